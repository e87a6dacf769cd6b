# Trains mlp on three pods, and goes on with two. Push the image of docker/Dockerfile, name it below, and:
#   openssl rand -hex 32 | tr -d '\n' | kubectl create secret generic lockstep --from-file token=/dev/stdin
#   kubectl apply --filename examples/kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: lockstep
spec:
  # Pod N is lockstep-N.lockstep in DNS. The first is the first coordinator.
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A pod exits with 0 only when training is complete, which it may be on two pods of the three.
  # This needs Kubernetes 1.31.
  successPolicy:
    rules:
      - succeededCount: 1
  # A pod that fails starts again, and joins the others.
  backoffLimit: 30
  template:
    metadata:
      labels: {app: lockstep}
    spec:
      subdomain: lockstep
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      # Otherwise the Service below would add variables that start with LOCKSTEP_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node
          image: registry.example.com/lockstep
          args: [lockstep, run, --nnodes, "2:3", --nproc-per-node, "1",
                 --rdzv-endpoint, "lockstep-0.lockstep:29400",
                 mlp, --threads, "2", --shards, "6", --checkpoint-dir, states, --report, report.json]
          env:
            - name: LOCKSTEP_TOKEN
              valueFrom:
                secretKeyRef: {name: lockstep, key: token}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            # For GPUs, add nvidia.com/gpu here and --device cuda above, with docker/Dockerfile.cuda.
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: job, mountPath: /job}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: job
          persistentVolumeClaim: {claimName: lockstep}
        # Several ranks in a pod are faster with more than the default 64 MB.
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: lockstep}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lockstep
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
# MPI's traffic is neither encrypted nor authenticated, so only the job's pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep
spec:
  podSelector:
    matchLabels: {app: lockstep}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: lockstep}
