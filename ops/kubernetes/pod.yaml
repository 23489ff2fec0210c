# What every role's pods have in common.
apiVersion: apps/v1
kind: Deployment
metadata: { name: any }
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would add FRAMEQUEUE_ variables.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001 # A persistent volume would otherwise be root's alone.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: framequeue
          envFrom:
            - configMapRef: { name: framequeue }
            - secretRef: { name: framequeue }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
