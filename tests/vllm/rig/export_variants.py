"""`warpsmith export`, in warpsmith's environment, with each kernel's full verdict cut down to its first case.

Every variant still goes through the gates. The full verdicts of a layer's kernels would be too slow for a test.
"""

from warpsmith.cli.app import main
from warpsmith.evaluators.evaluator import Evaluator

Evaluator.cases = lambda self, full, seed: self.contract.cases[:1]
main()
