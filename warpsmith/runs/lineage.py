"""The run's own git repository: a commit and a branch for each candidate."""

import contextlib
import io
import subprocess
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from warpsmith.errors import InputError, ToolFault
from warpsmith.targets.candidate import Candidate

try:
    import git
except ImportError as error:
    raise ToolFault("a run keeps its candidates in git, and `git` is not on PATH") from error
from git.objects.fun import tree_to_stream
from gitdb import IStream


class Lineage:
    def __init__(self, path: Path, *, writable: bool) -> None:
        """A writer holds the run's lock, so any lock of git's was left by a kill."""
        self._path = path
        if writable:
            for lock in path.rglob("*.lock"):
                lock.unlink()
            with self._writing():
                git.Repo.init(path, bare=True, initial_branch="best", expand_vars=False).close()

    @cached_property
    def _repo(self) -> git.Repo:
        repo = git.Repo(self._path, expand_vars=False)
        repo.odb.new_objects_mode = self._path.stat().st_mode & 0o444  # it would ignore the umask
        return repo

    def commit(self, name: str, candidate: Candidate, parent: str | None, author: str, message: str) -> str:
        entries = [
            (self._store("blob", text.encode()), 0o100644, file) for file, text in sorted(candidate.files().items())
        ]
        tree = io.BytesIO()
        tree_to_stream(entries, tree.write)
        commit = git.Commit.create_from_tree(
            self._repo,
            git.Tree(self._repo, self._store("tree", tree.getvalue())),
            message,
            parent_commits=[self._repo.commit(parent)] if parent else [],
            author=git.Actor(author, "warpsmith@invalid"),
            committer=git.Actor("warpsmith", "warpsmith@invalid"),
        )
        self.point(name, commit.hexsha)
        return commit.hexsha

    def point(self, branch: str, commit: str) -> None:
        with self._writing():
            self._repo.git.update_ref(f"refs/heads/{branch}", commit)

    def read(self, commit: str) -> Candidate:
        try:
            blobs = self._repo.commit(commit).tree.blobs
            return Candidate.from_files({blob.name: blob.data_stream.read().decode() for blob in blobs})
        except (ValueError, LookupError, OSError, git.GitError) as error:
            raise InputError(f"{self._path} does not hold commit {commit[:10]} whole: {error}") from None

    def require(self, commits: list[str]) -> None:
        """One call of git finds a missing object. Reading each commit is slow, and serves only to name it."""
        command = ["git", f"--git-dir={self._path}", "rev-list", "--objects", "--quiet", "--stdin"]
        if commits and subprocess.run(command, input="\n".join(commits).encode(), capture_output=True).returncode:
            for commit in commits:
                self.read(commit)

    def close(self) -> None:
        if "_repo" in vars(self):
            self._repo.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except git.GitCommandError as error:
            reason = error.stderr.strip().removeprefix("stderr: ")
            raise ToolFault(f"git cannot write to {self._path}: {reason}") from None

    def _store(self, kind: str, data: bytes) -> bytes:
        return bytes(self._repo.odb.store(IStream(kind.encode(), len(data), io.BytesIO(data))).binsha)
