# Two pods of four GPUs. WORKERS is the number of GPUs in all.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: settings
    behavior: merge
    literals: [DEVICE=cuda, WORKERS=8, PRETRAIN_PRESET=base, FINETUNE_PRESET=modelnet40]
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: add, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 2}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {nvidia.com/gpu: 4, cpu: "16", memory: 96Gi, ephemeral-storage: 20Gi}
          limits: {nvidia.com/gpu: 4, cpu: "16", memory: 96Gi}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/volumes
        value:
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
        value:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
