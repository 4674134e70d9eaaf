apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rayjob.yaml]
configurations: [references.yaml]
configMapGenerator:
  - name: settings
    envs: [settings.env]
