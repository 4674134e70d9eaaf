# Two pods of eight cores, and a training worker in each.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: settings
    behavior: merge
    literals: [DEVICE=cpu, WORKERS=2, PRETRAIN_PRESET=tiny, FINETUNE_PRESET=classify-tiny]
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: add, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 2}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "8", memory: 16Gi, ephemeral-storage: 20Gi}
          limits: {cpu: "8", memory: 16Gi}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/volumes
        value:
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 6Gi}}
