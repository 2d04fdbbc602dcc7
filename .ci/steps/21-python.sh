need_python lint ruff mypy numpy
mapfile -t files < <(find . -name '*.py' -not -path './target/*')
"$TOOLS/lint/bin/ruff" check --no-cache "${files[@]}"
"$TOOLS/lint/bin/ruff" format --no-cache --check "${files[@]}"
# Each folder by itself, since scripts in different ones share names.
for folder in $(dirname "${files[@]}" | sort -u | grep -v bindings/python/tests); do
    "$TOOLS/lint/bin/mypy" --cache-dir "$TOOLS/mypy" --disallow-untyped-defs --ignore-missing-imports "$folder"/*.py
done
