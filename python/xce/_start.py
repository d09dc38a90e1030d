"""The script that a worker runs as a helper. Its arguments are the submitter's Python and path."""

import sys

if __name__ == "__main__":
    command = [sys.executable, *sys.argv]
    wanted, *paths = sys.argv[1:]
    found = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
    # Another Python must keep its own standard library, in order to say what is wrong.
    sys.path[:] = paths if found == wanted else sys.path[1:] + paths
    del sys.argv[1:]

    from xce._helper import refuse, serve

    if found == wanted:
        serve(command)
    else:
        refuse(f"{sys.executable} is {found} on this host, but the call comes from {wanted}")
