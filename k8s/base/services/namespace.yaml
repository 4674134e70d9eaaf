apiVersion: v1
kind: Namespace
metadata:
  name: strumamba
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Give this account a cloud identity to reach the object store without keys.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: strumamba-job
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mlflow
automountServiceAccountToken: false
