# Tells kustomize where a RayJob names its ConfigMap, so that each job gets its own.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: RayJob
        path: spec/submitterPodTemplate/spec/containers/envFrom/configMapRef/name
      - kind: RayJob
        path: spec/rayClusterSpec/headGroupSpec/template/spec/containers/envFrom/configMapRef/name
      - kind: RayJob
        path: spec/rayClusterSpec/workerGroupSpecs/template/spec/containers/envFrom/configMapRef/name
