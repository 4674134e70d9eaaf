apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../ray]
nameSuffix: -finetune
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayJob
      metadata: {name: strumamba}
      spec:
        entrypoint: >-
          k8s/driver run python launch/finetune.py $FINETUNE_PRESET workers=$WORKERS device=$DEVICE
          encoder=models:/encoder@$PRETRAIN_PRESET
          data=$STORAGE/shards out=$STORAGE/finetune-$FINETUNE_PRESET
