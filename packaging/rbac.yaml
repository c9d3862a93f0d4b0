# All that `kosa8 explore --cluster` needs, in one namespace. Its pods need no access to the API.
#   kubectl -n NAMESPACE apply -f rbac.yaml
#   kubectl -n NAMESPACE create rolebinding kosa8 --role kosa8 --user USER
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kosa8
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, patch, delete] # patch moves the deadline on
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list] # to say why a pod does not run
