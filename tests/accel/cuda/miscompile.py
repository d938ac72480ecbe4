"""A C++ compiler that first replaces text in the source. Its arguments: OLD NEW ... -- OPTIONS."""

import subprocess
import sys

if __name__ == "__main__":
    end, source = sys.argv.index("--"), sys.stdin.read()
    for old, new in zip(sys.argv[1:end:2], sys.argv[2:end:2], strict=True):
        source = source.replace(old, new)
    sys.exit(subprocess.run(["c++", *sys.argv[end + 1 :]], input=source, text=True).returncode)
