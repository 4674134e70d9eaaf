apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../ray]
nameSuffix: -shard
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayJob
      metadata: {name: strumamba}
      spec:
        entrypoint: >-
          k8s/driver run python launch/shard.py $SOURCE $STORAGE/shards
