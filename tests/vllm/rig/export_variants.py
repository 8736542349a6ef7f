"""`warpsmith export`, in warpsmith's environment, with each kernel and each variant judged on its first case alone.

The test then runs the variants in the emulator again, against vLLM's numbers. `make test-full` has the full verdicts.
"""

from warpsmith.cli.app import main
from warpsmith.contracts.search import variant_cases
from warpsmith.evaluators.evaluator import Evaluator
from warpsmith.export import exporter

Evaluator.cases = lambda self, full, seed: self.contract.cases[:1]
exporter.variant_cases = lambda *arguments: variant_cases(*arguments)[:1]
main()
