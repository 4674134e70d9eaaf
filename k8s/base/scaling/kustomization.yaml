apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../ray]
nameSuffix: -scaling
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayJob
      metadata: {name: strumamba}
      spec:
        entrypoint: >-
          k8s/driver run python launch/scaling.py device=$DEVICE
          data=$STORAGE/shards out=$STORAGE/scaling-$DEVICE
