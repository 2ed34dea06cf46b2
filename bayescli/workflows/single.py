"""The solution of one spec, from its document to its result directory."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bayescli import __version__
from bayescli.checkpoint import Checkpoint
from bayescli.core.errors import SpecError
from bayescli.core.progress import ProgressCallback, ignore_progress
from bayescli.files import FileStore
from bayescli.output.archives import collect_estimate_arrays, collect_sample_arrays, collect_view_arrays, write_npz
from bayescli.output.directory import ResultDirectory
from bayescli.output.stored_result import read_verified_summary
from bayescli.output.summary import build_summary
from bayescli.parallel.file_bundle import FileBundle
from bayescli.parallel.offloading import offload_model_calls
from bayescli.parallel.pool_factory import open_worker_pool
from bayescli.result import Result
from bayescli.spec.document import Document
from bayescli.spec.schema import dump_with_defaults, validate_spec
from bayescli.workflows.in_memory import receive_files, solve_in_memory
from bayescli.workflows.run import LoadingTimeout, ProblemRun, create_empty_result

# With one of these forward models, the solve stays in this process even with a cluster: the model calls are the work
# that is worth distributing, or the model may be unreachable from the cluster.
_EXTERNAL_MODEL_TYPES = ("python", "command", "umbridge")

type Summary = dict[str, Any]


@dataclass(frozen=True)
class SolveRequest:
    """A spec to solve into `output_directory`, with the options `--resume` and `--force`."""

    document: Document
    output_directory: Path
    resume: bool = False
    force: bool = False

    @property
    def _result_directory(self) -> ResultDirectory:
        return ResultDirectory(self.output_directory, self.document.path, self.force)

    @property
    def _spec_digest(self) -> str:
        return hashlib.sha256(json.dumps([__version__, self.document.values]).encode()).hexdigest()

    def find_current_summary(self) -> Summary | None:
        """Under `resume`, return the summary of an intact result of this spec and of its files as they are now."""
        if not self.resume:
            return None
        with suppress(SpecError, OSError):
            summary = read_verified_summary(self.output_directory)
            if summary.get("spec_digest") != self._spec_digest:
                return None
            self._result_directory.check_writable()
            files = FileStore(self.document.path.parent, self.document.in_memory_arrays)
            for entry in summary["files"]:
                files.hash_entry(entry)
            if files.get_digests() == summary["files"]:
                return summary
        return None

    def find_trusted_summary(self) -> Summary | None:
        """Return the current summary, unless it failed a check, which further sampling may correct."""
        summary = self.find_current_summary()
        return summary if summary and summary["status"] == "ok" else None

    def check_writable(self) -> None:
        """Raise `SpecError` if a result that is solved remotely could not be written to the output directory."""
        self._result_directory.check_writable()
        with Checkpoint(self.output_directory) as checkpoint:
            checkpoint.prepare_run(resume=False, force=self.force)

    def solve(self, progress: ProgressCallback = ignore_progress, cluster: str | None = None) -> tuple[Result, Summary]:
        """Solve the spec, write the result directory, and return the result with its summary."""
        progress("reading", None)
        try:
            if self.document.values.get("each"):
                return self._solve_each(progress, cluster)
            if cluster:
                return self._solve_with_cluster(progress, cluster)
            return self._solve_locally(progress)
        except LoadingTimeout:
            # Any checkpoint of an earlier run is left unchanged.
            self._result_directory.check_writable()
            result = create_empty_result(validate_spec(self.document.values))
            return result, self._write_files(result)

    def write_result(self, result: Result) -> Summary:
        """Write a `result` that was solved remotely, and return its summary."""
        with Checkpoint(self.output_directory) as checkpoint:
            return self._publish(result, checkpoint)

    def _solve_with_cluster(self, progress: ProgressCallback, cluster: str) -> tuple[Result, Summary]:
        with open_worker_pool(cluster, 1) as pool:
            bundle = pool.send_files(self.document.path.parent, self.document.values)
            if _has_external_model(self.document):
                with offload_model_calls(pool, bundle):
                    return self._solve_locally(progress)
            self.check_writable()
            progress("waiting for a worker of the cluster to solve it", None)
            result = pool.submit(solve_on_worker, self.document, bundle).result()
            return result, self.write_result(result)

    def _solve_locally(self, progress: ProgressCallback) -> tuple[Result, Summary]:
        run = ProblemRun(self.document)
        self._result_directory.check_writable()
        with run.create_checkpoint(self.output_directory) as checkpoint:
            checkpoint.prepare_run(self.resume, self.force)
            result = run.solve_with_metadata(checkpoint, progress)
            progress("writing", None)
            return result, self._publish(result, checkpoint)

    def _solve_each(self, progress: ProgressCallback, cluster: str | None) -> tuple[Result, Summary]:
        from bayescli.workflows.each import solve_each

        self._result_directory.check_writable()
        files = FileStore(self.document.path.parent).with_arrays(self.document.in_memory_arrays)
        with Checkpoint(
            self.output_directory, lambda: files.get_digests() | self._hash_each_spec(), files.hash_entry
        ) as checkpoint:
            checkpoint.prepare_run(resume=False, force=self.force)
            checkpoint.is_resuming = self.resume
            result = solve_each(self.document, files, progress, cluster, checkpoint)
            return result, self._publish(result, checkpoint)

    def _hash_each_spec(self) -> dict[str, str]:
        """Return a digest of all keys but `max_time`, the only one that may change when a run of `each` resumes."""
        spec = validate_spec(self.document.values)
        estimators = [dump_with_defaults(options) | {"max_time": None} for _, options in spec.keyed_estimators]
        values = dump_with_defaults(spec) | {"estimator": estimators}
        return {"spec": hashlib.sha256(json.dumps(values).encode()).hexdigest()}

    def _publish(self, result: Result, checkpoint: Checkpoint) -> Summary:
        """Write `result`, and then reduce `checkpoint` to the state that `--resume` can use."""
        summary = self._write_files(result)
        if result.has_timed_out:
            checkpoint.finish_after_timeout()
        else:
            checkpoint.finish()
        return summary

    def _write_files(self, result: Result) -> Summary:
        archives = {
            "estimates.npz": collect_estimate_arrays(result),
            "samples.npz": collect_sample_arrays(result),
            "views.npz": collect_view_arrays(result),
        }
        writers = {name: partial(write_npz, arrays=arrays) for name, arrays in archives.items() if arrays}
        return self._result_directory.publish(writers, build_summary(result) | {"spec_digest": self._spec_digest})


def solve_on_worker(document: Document, bundle: FileBundle) -> Result:
    """Solve `document` on a worker of a cluster, with its files from `bundle`, and return the result unwritten."""
    files = receive_files(document, bundle)
    try:
        if document.values.get("each"):
            from bayescli.workflows.each import solve_each

            return solve_each(document, files, ignore_progress, None)
        return solve_in_memory(ProblemRun(document, files))
    except LoadingTimeout:
        return create_empty_result(validate_spec(document.values))


def _has_external_model(document: Document) -> bool:
    with document.locate_errors():
        observations = validate_spec(document.values).keyed_observations
    return any(settings.forward.type in _EXTERNAL_MODEL_TYPES for _, settings in observations)
