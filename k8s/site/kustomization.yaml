# Where things run, and from which image. Every overlay includes this.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: strumamba
images:
  - name: strumamba-dist
    newName: registry.example.com/strumamba-dist
    newTag: 0.1.0
