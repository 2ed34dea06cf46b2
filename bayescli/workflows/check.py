"""The work of `bayes check`: validation, loading and planning of a spec, without solving it."""

from pathlib import Path

from bayescli.files import FileStore
from bayescli.spec.document import Document
from bayescli.spec.schema import validate_spec
from bayescli.workflows.run import ProblemRun
from bayescli.workflows.sweep import apply_combination, list_combinations


def check_spec(document: Document) -> tuple[ProblemRun, dict[str, str]]:
    """Return the planned first problem of `document`, and the number of runs under `sweep` and problems under `each`.

    The other runs of a sweep are validated, but their files are not read.
    """
    counts = {}
    if "sweep" in document.values:
        run_documents = [apply_combination(document, settings) for settings in list_combinations(document).values()]
        for run_document in reversed(run_documents):
            with run_document.locate_errors():
                validate_spec(run_document.values)
        counts["sweep"] = f"{len(run_documents):,} runs"
        document = run_documents[0]
    if document.values.get("each"):
        from bayescli.workflows.each import estimate_each_bytes, load_pilot

        pilot = load_pilot(document, FileStore(document.path.parent))
        run = pilot.run
        counts["each"] = f"{len(pilot.problems):,} problems"
        for plan in run.plans:
            plan.cost.memory_bytes += estimate_each_bytes(len(pilot.problems), run)
    else:
        run = ProblemRun(document)
    run.check_disk_space(run.create_checkpoint(Path("results")))
    return run, counts
