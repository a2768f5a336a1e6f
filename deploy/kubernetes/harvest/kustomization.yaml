# A harvest in parts, on a GPU each. It needs the claim layertap-harvest: a volume that all pods can
# write (ReadWriteMany), with the prompts on it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
images:
  - name: layertap
    newName: registry.example.org/layertap
    newTag: cuda
# Kubernetes tells a pod its index but not how many there are, so this copies that into --part.
replacements:
  - source:
      kind: Job
      fieldPath: spec.completions
    targets:
      - select:
          kind: Job
        fieldPaths:
          - spec.template.spec.containers.[name=harvest].command.2
        options:
          delimiter: /
          index: 1
