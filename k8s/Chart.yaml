apiVersion: v2
name: mercury-serve
description: A self-hosted inference service for diffusion language models, as a KubeRay RayService or a Deployment
type: application
version: 0.2.0
appVersion: 0.2.0
annotations:
  rayVersion: 2.61.0
