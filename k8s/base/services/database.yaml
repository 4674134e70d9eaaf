apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mlflow-database
spec:
  serviceName: mlflow-database
  selector:
    matchLabels: {app.kubernetes.io/component: mlflow-database}
  template:
    metadata:
      labels: {app.kubernetes.io/component: mlflow-database}
    spec:
      serviceAccountName: mlflow
      securityContext:
        runAsNonRoot: true
        # The image's own `postgres` user.
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17-bookworm
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - {name: POSTGRES_DB, value: mlflow}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow-database, key: password}
            # Below the mount, whose top folder is not the user's own.
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
          ports: [{containerPort: 5432}]
          readinessProbe:
            exec: {command: [pg_isready, --host=127.0.0.1, --username=mlflow]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow-database
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: mlflow-database}
  ports: [{port: 5432}]
