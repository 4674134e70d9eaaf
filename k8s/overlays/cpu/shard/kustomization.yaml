apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../base/shard]
components: [../../../hardware/cpu, ../../../site]
