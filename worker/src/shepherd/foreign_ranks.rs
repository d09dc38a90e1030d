//! Ending the ranks that one MPI library's launcher has started for a program of another library.
//!
//! Such a rank does not recognise its launcher, and runs alone in a world of one without an error.

use std::collections::HashSet;
use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use bstr::ByteSlice;
use xce_model::text::printable;

use crate::processes::{self, Pid, Process};

/// The names of the symbols that a program imports are within this many bytes of its start.
const SYMBOL_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    OpenMpi,
    /// MPICH, and the libraries that derive from it.
    Mpich,
}

impl Family {
    /// The family of the launcher, if the process is the one whose children are ranks.
    fn of_launcher(process: &Process) -> Option<Self> {
        match &process.name()[..] {
            b"hydra_pmi_proxy" => Some(Self::Mpich),
            // Open MPI's `mpirun` has many names. Its ranks' variables tell it from MPICH's.
            b"orted" | b"orterun" | b"prted" | b"prterun" | b"prte" => Some(Self::OpenMpi),
            name if name.starts_with(b"mpirun") || name.starts_with(b"mpiexec") => {
                Some(Self::OpenMpi)
            }
            _ => None,
        }
    }

    fn size_variable(self) -> &'static str {
        match self {
            Self::OpenMpi => "OMPI_COMM_WORLD_SIZE",
            Self::Mpich => "PMI_SIZE",
        }
    }

    fn other(self) -> Self {
        match self {
            Self::OpenMpi => Self::Mpich,
            Self::Mpich => Self::OpenMpi,
        }
    }

    /// Whether a process with these mappings can talk to the family's launcher.
    fn is_in(self, maps: &[u8]) -> bool {
        let libraries: &[&str] = match self {
            // MPICH can be built to speak PMIx.
            Self::OpenMpi => &["/libopen-pal", "/libpmix"],
            Self::Mpich => &["/libmpich", "/libmpi.so.12"],
        };
        libraries.iter().any(|library| maps.contains_str(library))
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH or Intel MPI",
        })
    }
}

/// What the searches of a job's processes have found so far.
#[derive(Default)]
pub struct ForeignRanks {
    /// The ranks that need no further look.
    cleared: HashSet<Pid>,
    /// The programs that looked foreign at the last search. They may still have been loading.
    suspects: HashSet<Pid>,
}

impl ForeignRanks {
    /// Kills the programs in the job's `tree` that look foreign for the second time in a row. Their
    /// launcher then fails.
    pub fn end_in(&mut self, tree: &[Process]) {
        let (cleared, suspects) =
            (std::mem::take(&mut self.cleared), std::mem::take(&mut self.suspects));
        let parent_ids: HashSet<_> = tree.iter().map(|it| it.parent).collect();
        for parent in tree.iter().filter(|it| parent_ids.contains(&it.pid)) {
            let Some(launcher) = Family::of_launcher(parent) else { continue };
            for rank in tree.iter().filter(|it| it.parent == parent.pid) {
                if cleared.contains(&rank.pid) {
                    self.cleared.insert(rank.pid);
                } else if let Some(program) = self.foreign_program(rank, tree, launcher) {
                    if suspects.contains(&program.pid) {
                        end(&program, launcher);
                    }
                    self.suspects.insert(program.pid);
                }
            }
        }
    }

    /// The MPI program among a rank's processes, unless any of them can talk to the launcher.
    fn foreign_program(
        &mut self,
        rank: &Process,
        tree: &[Process],
        launcher: Family,
    ) -> Option<Process> {
        rank.variable(launcher.size_variable()).filter(|size| size != "1")?;
        let mut foreign = None;
        for process in processes::trees(tree, |it| it.pid == rank.pid) {
            let maps = process.mappings();
            if foreign.is_none() && Family::of_launcher(&process).is_some() {
                // The rank has a launcher of its own, or has only just been forked from its parent.
                // A daemon that a lone rank of Open MPI starts comes after that rank.
                return None;
            } else if launcher.is_in(&maps) {
                self.cleared.insert(rank.pid);
                return None;
            } else if launcher.other().is_in(&maps) && calls_mpi(&process, &maps) {
                foreign.get_or_insert(process);
            }
        }
        foreign
    }
}

/// The cause goes to the program's own error stream, which the launcher forwards from any host.
fn end(program: &Process, launcher: Family) {
    let line = format!(
        "xce: {} is built with {}, so the launcher of {launcher} runs each rank alone. Start it \
         with its own library's launcher, or with `xcectl tasks`\n",
        printable(program.name()),
        launcher.other(),
    );
    let mut options = File::options();
    options.append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let errors = options.open(format!("/proc/{}/fd/2", program.pid));
    // The launcher reports the killed rank in any case.
    let _ = errors.and_then(|mut errors| errors.write_all(line.as_bytes()));
    processes::signal(program.pid, libc::SIGKILL);
}

/// Many programs load an MPI library only because another library does, and never use it.
fn calls_mpi(process: &Process, maps: &[u8]) -> bool {
    let mut start = Vec::new();
    let program = File::open(format!("/proc/{}/exe", process.pid));
    let _ = program.and_then(|file| file.take(SYMBOL_BYTES).read_to_end(&mut start));
    ["\0MPI_Init", "\0mpi_init_"].iter().any(|symbol| start.contains_str(symbol))
        || maps.contains_str("/mpi4py/MPI.")
}
