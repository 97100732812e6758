"""A study's TOML file: its text, its form, and the places of its mistakes."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.base.files import safe_name
from jaxsaerl.settings.fields import check
from jaxsaerl.settings.studies import Scale, built_in

_MOST_BYTES, _MOST_DEPTH = 2**22, 12
_BARE_COUNT = re.compile(r"[^#]*?[=\[,]\s*(\d[\d._]*[kKmMbBgG])\b")
_GRID = {"algorithms": object, "envs": object, "tasks": object, "seeds": object}
_GRID |= {"settings": dict, "tests": list}
_VARIANT = _GRID | {"label": str, "start_from": str}
_SCALE = _GRID | {"title": str, "note": str, "variants": list, "report": dict}
_TOP = _SCALE | {"scales": dict}
_REPORT = {"target_from": str, "floors": bool}
_FORMS = {dict: "a table", list: "a list of tables", str: "text", bool: "true or false"}


def _decoded(data: bytes) -> str:
    """Windows' editors and shells write byte-order marks, UTF-16 and CRLF."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    return data.decode(encoding).replace("\r\n", "\n")


def _check_size(value: Any, depth: int = 0) -> None:
    if depth > _MOST_DEPTH:
        raise ValueError(f"it is nested more than {_MOST_DEPTH} deep")
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("it has an integer of more than 64 bits")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, depth + 1)


class StudyFile(NamedTuple):
    path: Path
    text: str

    @property
    def name(self) -> str:
        return safe_name(self.path.stem)

    @classmethod
    def find(cls, study: Any) -> "StudyFile":
        """A built-in study by its name, or a file."""
        if not isinstance(study, str | os.PathLike):
            raise InputError(
                f"a study is a built-in name or a TOML file's path, not a {type(study).__name__}."
            )
        path = built_in().get(str(study)) or Path(os.path.expanduser(study))  # noqa: PTH111
        if not path.exists() and not path.suffix and len(path.parts) <= 1:
            raise unknown("study", str(study), built_in())
        try:
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
            if len(data) > _MOST_BYTES:
                raise InputError(f"{path} is too large to be a study. Give a TOML file.")
            return cls(path, _decoded(data))
        except OSError as error:
            raise InputError(f"cannot read the study {path}: {error.strerror}.") from None
        except UnicodeError:
            raise InputError(f"{path} is not text. Save it as UTF-8 or UTF-16.") from None

    def _line(self, message: str) -> str:
        """The line that holds what `message` names, if only one can be meant."""
        lines = self.text.splitlines()
        quoted = re.findall(r"'([^']+)'", message.partition("Did you mean")[0])
        flags = [flag.replace("-", "[-_]") for flag in re.findall(r"--([a-z-]+)", message)]
        for pattern in (*map(re.escape, quoted[:1]), *flags[:1]):
            word = re.compile(rf"^[^#]*(?<![\w-]){pattern}(?![\w-])")
            if len(found := [n for n, line in enumerate(lines, 1) if word.search(line)]) == 1:
                return f", line {found[0]}"
        return ""

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Say where in the file the block's InputError lies."""
        try:
            yield
        except InputError as error:
            within = f", in {place}" if place else ""
            raise InputError(f"{self.path}{self._line(str(error))}{within}: {error}") from None

    def _check(self, table: Any, forms: Mapping[str, type], place: str) -> None:
        with self.at(place):
            for key, value in table.items():
                if key not in forms:
                    raise unknown("key", key, forms)
                fits = isinstance(value, forms[key])
                if not fits or (forms[key] is list and not all(type(x) is dict for x in value)):
                    raise InputError(f"{key!r} must be {_FORMS[forms[key]]}.")
        prefix = f"{place}." if place else ""
        for number, variant in enumerate(table.get("variants", ()), 1):
            self._check(variant, _VARIANT, f"{prefix}variants[{number}]")
        if "report" in table:
            self._check(table["report"], _REPORT, f"{prefix}report")

    def scales(self) -> dict[str | None, dict[str, Any]]:
        """The study at each scale that it has, or at None. All have been checked for their form."""
        try:
            top = tomllib.loads(self.text)
            _check_size(top)
        except (ValueError, RecursionError) as error:
            for number, line in enumerate(self.text.splitlines(), 1):
                if (count := _BARE_COUNT.match(line)) and f"line {number}," in str(error):
                    raise InputError(
                        f"{self.path}, line {number}: a count with a letter needs quotes. Write "
                        f'"{count[1]}".'
                    ) from None
            raise InputError(f"{self.path} is not valid TOML: {error}.") from None
        self._check(top, _TOP, "")
        found: dict[str | None, dict[str, Any]] = {}
        for name, own in top.pop("scales", {}).items():
            with self.at("scales"):
                if not isinstance(own, dict):
                    raise InputError(f"{name!r} must be a table.")
                scale = check("scale", Scale, name)
            self._check(own, _SCALE, f"scales.{name}")
            found[scale] = under(top, own)
        return found or {None: top}


def under(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """`own`'s keys replace `base`'s, but settings are replaced one by one."""
    both = (*base.get("settings", {}).items(), *own.get("settings", {}).items())
    return {**base, **own, "settings": {name.replace("-", "_"): value for name, value in both}}
