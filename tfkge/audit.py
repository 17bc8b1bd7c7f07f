"""Lists the recorded facts that are most likely to be false, worst first.

python -m tfkge.audit --model_path=runs/geo --top_k=20
python -m tfkge.audit --model_path=RUN --top_k=500 --explain --output=doubts.csv
"""

import dataclasses
from collections.abc import Sequence

from tfkge import cli
from tfkge.api.predictor import load
from tfkge.inference.options import ExplainOptions, OutputOptions
from tfkge.utils.settings import Settings, required, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditOptions(Settings):
    """What to audit:"""

    model_path: str = required("A run directory. All its facts are scored, held-out ones too.")
    top_k: int = setting(10, "The maximum number of facts to list.", minimum=1)
    progress: bool = setting(True, "Show progress on standard error.")


GROUPS = (AuditOptions, ExplainOptions, OutputOptions)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(argv, __doc__, *GROUPS)
    output, options = OutputOptions.take(flags), AuditOptions.take(flags)
    table = load(options.model_path).audit(
        top_k=options.top_k, explain=ExplainOptions.take(flags).explain, progress=options.progress
    )
    output.write(table)


if __name__ == "__main__":
    cli.run(main)
