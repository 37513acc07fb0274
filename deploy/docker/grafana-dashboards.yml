apiVersion: 1
providers:
  - {name: Labfabric, options: {path: /dashboards}}
