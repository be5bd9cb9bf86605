apiVersion: v2
name: whydns
description: Finds out why DNS fails in a Kubernetes pod
type: application
version: 0.2.0
appVersion: 0.2.0
