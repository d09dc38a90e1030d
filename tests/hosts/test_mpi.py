"""Open MPI across two hosts whose PMIx releases differ: from a folder on NFS, and in an image."""

import shutil
from pathlib import Path

import images
from cluster import Case, head, node1, node2, on_each
from guests import REPOSITORY, local

LIBRARIES = next(Path("/usr/lib").glob("*/openmpi")).parent
SHAPE = "--nodes 2 --tasks-per-node 2 --require host=node1,node2"


def build_tree():
    """busybox, this machine's Open MPI with the least of its plug-ins, and /bin/allreduce."""
    root = images.busybox_tree("mpi")
    program = root / "bin/allreduce"
    local("mpicc.openmpi", REPOSITORY / "examples/mpi/allreduce.c", "-o", program)
    plugins = [it for name in ["openmpi", "pmix2"] for it in (LIBRARIES / name).rglob("*mca_*.so")]
    # The plug-ins for fast networks would bring their drivers along.
    unwanted = ["ucx", "ofi", "psm", "openib", "uct", "cuda", "usnic", "romio", "prm_", "pnet"]
    plugins = [it for it in plugins if not any(word in it.name for word in unwanted)]
    launchers = [Path("/usr/bin/orterun"), Path("/usr/bin/orted")]
    helps = Path("/usr/share/openmpi").glob("help-*")
    for path in {
        *plugins,
        *launchers,
        *helps,
        *images.libraries_of([program, *plugins, *launchers]),
    }:
        copy = root / path.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (root / "usr/bin/mpirun").symlink_to("orterun")
    return root


def prepare():
    images.install_runtimes()
    images.publish(build_tree())


class Worlds(Case):
    def check(self, options, launcher, program="allreduce"):
        said = self.output_of(f"{SHAPE} {options}", f"{launcher} {program}")
        ranks = sorted(line for line in said.splitlines() if line.startswith("rank "))
        hosts = sorted(line.split()[5] for line in ranks)
        self.assertEqual(hosts, ["node1:"] * 2 + ["node2:"] * 2, said)
        self.assertEqual(
            [it.split(" on ")[0] for it in ranks], [f"rank {n} of 4" for n in range(4)]
        )
        self.assertTrue(all(line.endswith("add up to 6") for line in ranks), said)

    def test_under_apptainer(self):
        for launcher in ["xcectl tasks --", "mpirun"]:
            self.check(f"--image {images.FOLDER}/mpi.sif", launcher)

    def test_under_podman(self):
        on_each([node1, node2], lambda node: images.import_into_podman(node, "ann", "mpi"))
        self.check("--image localhost/mpi", "xcectl tasks --")

    def test_from_a_shared_folder(self):
        """The hosts' own Open MPIs differ, so both use one on NFS, as with a site's modules."""
        root = f"{images.FOLDER}/mpi"
        head.ok(f"mkdir -p {root}; tar -xf {root}.tar -C {root}")
        libraries = f"{root}{LIBRARIES}"
        self.write(
            "rank",
            f"""export OMPI_MCA_mca_base_component_path={libraries}/openmpi/lib/openmpi3
            export PMIX_MCA_mca_base_component_path={libraries}/pmix2/lib/pmix
            exec {root}/lib*/ld-linux* --library-path {root}/lib/{LIBRARIES.name}:{libraries} \\
                {root}/bin/allreduce""",
        )
        self.check("", "xcectl tasks --", "sh rank")
