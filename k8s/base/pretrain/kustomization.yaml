apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../ray]
nameSuffix: -pretrain
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayJob
      metadata: {name: strumamba}
      spec:
        entrypoint: >-
          k8s/driver run python launch/pretrain.py $PRETRAIN_PRESET workers=$WORKERS device=$DEVICE
          data=$STORAGE/shards out=$STORAGE/pretrain-$PRETRAIN_PRESET
          tracking.alias=$PRETRAIN_PRESET
