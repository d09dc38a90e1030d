//! Real MPI programs, started in each of the three ways. MPI looks host names up and listens on
//! every address, so each test has a network of its own.

use std::path::Path;

use rustix::thread::UnshareFlags;

use crate::harness::{Cluster, Network, Ran, assert_has, is_alive, skip};
use crate::parallel::{cluster_of, sorted};
use crate::probes::wrapped_worker;
use crate::scenario::script;

const LAUNCHERS: [&str; 3] =
    ["xcectl tasks -- ./mpich", "mpiexec.mpich ./mpich", "mpirun.openmpi ./openmpi"];
/// Open MPI's own safeguard, which has nothing to do with where it runs.
const AS_ROOT: &str = "--env OMPI_ALLOW_RUN_AS_ROOT=1 --env OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";

/// The address of the test's own namespace.
const HUB: &str = "10.9.0.254";
const MACHINES: [&str; 2] = ["one", "two"];

/// Each machine is named by its address, so that no name has to be looked up.
pub fn isolated(test: impl FnOnce(&Network) + Send) {
    Network::with(&MACHINES, |network| {
        let Some(network) = network else { skip("needs network namespaces") };
        // SAFETY: only `FILES` could leave this thread with descriptors that others lack.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUTS) }.unwrap();
        rustix::system::sethostname(HUB.as_bytes()).unwrap();
        test(&network);
    });
}

fn compile(cluster: &Cluster, flavour: &str, source: &Path) {
    let mut compiler = cluster.command(format!("mpicc.{flavour}"));
    Ran::of(compiler.args(["-Wall", "-Wextra", "-Werror", "-o", flavour]).arg(source)).ok();
}

fn allreduce_in_every_way(cluster: &Cluster, hosts: [&str; 2]) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/mpi/allreduce.c");
    ["mpich", "openmpi"].into_iter().for_each(|flavour| compile(cluster, flavour, &source));
    for launcher in LAUNCHERS {
        let printed =
            cluster.ok(&format!("run --nodes 2 --tasks-per-node 2 {AS_ROOT} -- {launcher}"));
        let lines = sorted(printed.lines());
        let order = if printed.contains(&format!("rank 0 of 4 on {}:", hosts[0])) {
            [0, 0, 1, 1]
        } else {
            [1, 1, 0, 0]
        };
        let expected = (0..4).map(|rank| {
            format!("rank {rank} of 4 on {}: the ranks add up to 6", hosts[order[rank]])
        });
        assert_eq!(lines, Vec::from_iter(expected), "{launcher}");
    }
}

#[test]
fn an_allreduce_spans_two_workers_of_one_machine() {
    isolated(|_| {
        let (cluster, _workers) = cluster_of("ab", "");
        allreduce_in_every_way(&cluster, ["a", "b"]);

        // A job that one of these submits must not be sent to files that will have gone.
        let inner =
            "xcectl submit --stdout inner -- sh -c 'env | grep -c -e ^HYDRA -e ^OMPI_MCA -e ^PMI_'";
        cluster.ended(
            cluster.ok(&format!("run --nodes 2 -- xcectl tasks --tasks 1 -- {inner}")).trim(),
        );
        assert_eq!(cluster.read("inner"), "0\n");
    });
}

#[test]
fn an_allreduce_spans_hosts_with_their_own_addresses_and_a_cut_ends_the_job() {
    isolated(|network| {
        let mut cluster = Cluster::unstarted("");
        let listen = format!("listen = '{HUB}:0'");
        let timing = "heartbeat_interval = '1s'\nhost_lost_after = '1s'";
        cluster.write(
            "controller.conf",
            format!("state_dir = 'state'\n{listen}\n{timing}\n[local_worker]\nenabled = false"),
        );
        cluster.start_controller();
        let _workers = MACHINES.map(|machine| {
            let (entrance, address) = (network.entrance(machine), network.address(machine));
            let named = format!(r#"unshare --uts sh -c 'hostname {address}; exec "$@"' -"#);
            wrapped_worker(&cluster, &format!("nsenter {entrance} {named}"), &address, "--cpus 2")
        });
        let addresses =
            cluster.ok("run --nodes 2 -- xcectl tasks -- sh -c 'hostname -I | cut -d\" \" -f1'");
        assert_eq!(sorted(addresses.lines()), ["10.9.0.1", "10.9.0.2"]);
        allreduce_in_every_way(&cluster, ["10.9.0.1", "10.9.0.2"]);

        let id = script(
            &cluster,
            "--nodes 2 --no-requeue",
            "xcectl tasks -- sh -c 'echo >> began; sleep 1000'",
        );
        cluster.wait_for_lines("began", 2);
        network.deafen("two", &[]);
        assert_has(&cluster.ended(id)["reason"]["text"].to_string(), "its host 10.9.0.2 was lost");
    });
}

#[test]
fn an_abort_ends_every_rank_with_its_code_and_a_cancel_ends_what_a_launcher_started() {
    const PROGRAM: &str = r#"
        #include <mpi.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            int rank;
            MPI_Init(&argc, &argv);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            if (rank == 1 && argc > 1) MPI_Abort(MPI_COMM_WORLD, 42);
            printf("%d\n", (int)getpid());
            fflush(stdout);
            return pause();
        }
    "#;
    isolated(|_| {
        let (cluster, _workers) = cluster_of("ab", "");
        cluster.write("waits.c", PROGRAM);
        ["mpich", "openmpi"]
            .into_iter()
            .for_each(|flavour| compile(&cluster, flavour, Path::new("waits.c")));
        assert_eq!(cluster.run("run --nodes 2 -- xcectl tasks -- ./mpich abort").code, Some(42));

        for launcher in &LAUNCHERS[1..] {
            let id = script(
                &cluster,
                &format!("--nodes 2 --stdout %j --stderr none {AS_ROOT}"),
                launcher,
            );
            let pids: Vec<u32> = cluster
                .wait_for_lines(&id.to_string(), 2)
                .iter()
                .map(|pid| pid.parse().unwrap())
                .collect();
            cluster.ok(&format!("cancel {id}"));
            cluster.ended(id);
            assert!(!pids.into_iter().any(is_alive), "{launcher}");
        }
    });
}
