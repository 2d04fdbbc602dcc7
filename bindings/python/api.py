"""Prints the package's public names for `cargo xtask api`, from its source: a line for each, and for each keyword."""

import ast
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent / "bitgrad"


def exported(module: ast.Module) -> list[str]:
    lists = [
        item.value
        for item in module.body
        if isinstance(item, ast.Assign) and ast.unparse(item.targets[0]) == "__all__"
    ]
    return [name for value in lists for name in ast.literal_eval(value)]


def of_function(path: str, function: ast.FunctionDef) -> Iterator[str]:
    given = function.args
    positional = ast.arguments([], given.args, None, [], [], None, given.defaults)
    kind = "property" if function.decorator_list else "def"
    yield f"{kind} {path}({ast.unparse(positional)}) -> {ast.unparse(function.returns or ast.Constant(None))}"
    for keyword, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        yield f"keyword {path}.{ast.unparse(keyword)}" + (
            f" = {ast.unparse(default)}" if default else ""
        )


def of_class(
    path: str, own: ast.ClassDef, definitions: dict[str, ast.stmt]
) -> Iterator[str]:
    for base in [definitions.get(ast.unparse(base)) for base in own.bases]:
        if isinstance(base, ast.ClassDef):
            yield from of_class(path, base, definitions)
    for member in own.body:
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            yield from of_function(f"{path}.{member.name}", member)
        elif isinstance(member, ast.AnnAssign) and not ast.unparse(member).startswith(
            "_"
        ):
            yield f"field {path}.{ast.unparse(member)}"


def main() -> None:
    modules = {
        file.stem: ast.parse(file.read_text()) for file in sorted(PACKAGE.glob("*.py"))
    }
    items = [item for module in modules.values() for item in module.body]
    definitions: dict[str, ast.stmt] = {
        item.name: item
        for item in items
        if isinstance(item, (ast.ClassDef, ast.FunctionDef))
    }
    for stem, module in modules.items():
        for name in exported(module):
            path, item = (
                f"bitgrad.{stem}.{name}".replace(".__init__", ""),
                definitions.get(name),
            )
            if isinstance(item, ast.FunctionDef):
                print(*of_function(path, item), sep="\n")
            elif isinstance(item, ast.ClassDef):
                # A field that a class has itself takes the place of its base's.
                lines = of_class(path, item, definitions)
                members = {line.split(":")[0]: line for line in lines}
                print(f"class {path}", *members.values(), sep="\n")
            else:
                print(f"name {path}")


if __name__ == "__main__":
    main()
