"""The kernel variants that a deployment of Kimi K3 calls, and the seams that they go into."""

from warpsmith.models.kimi_k3.deployment.speculation import SpeculativeDeployment


class Deployment(SpeculativeDeployment, frozen=True):
    pass
