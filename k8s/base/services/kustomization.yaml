# What outlives the jobs: apply it once, before them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, network-policy.yaml, database.yaml, mlflow.yaml]
