//! Making the kernel's out-of-memory killer take jobs before XCE's own processes.
//!
//! A child inherits its score, and opening a file in `/proc` for each child would slow launches down.
//! So the shepherd takes the child's score itself for the moment of the spawn.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use xce_model::units::Size;

/// The shepherd's `oom_score_adj` file, and its own value.
static OWN: OnceLock<(File, i16)> = OnceLock::new();

/// What is added to a process's badness, in thousandths of the memory.
#[derive(Clone, Copy)]
pub enum OomScore {
    /// The score of any ordinary process on the host.
    SiteScript = 0,
    /// A job that has claimed its memory goes before the services of a user's session, which have 200.
    Claimed = 300,
    Unclaimed = 1000,
}

/// Opens the shepherd's file. That must happen while the process is still dumpable, and so owns it.
pub fn open() {
    let mut text = String::new();
    if let Ok(mut file) = File::options().read(true).write(true).open("/proc/self/oom_score_adj")
        && file.read_to_string(&mut text).is_ok()
        && let Ok(own) = text.trim().parse()
    {
        OWN.get_or_init(|| (file, own));
    }
}

impl OomScore {
    pub fn of_job(mem: Option<Size>) -> Self {
        if mem.is_some() { Self::Claimed } else { Self::Unclaimed }
    }

    /// Runs `spawn` with this score. If the caller is privileged, the child can never lower it.
    pub fn apply_to<T>(self, spawn: impl FnOnce() -> T) -> T {
        let Some((file, own)) = OWN.get().filter(|(_, own)| *own < self as i16) else {
            return spawn();
        };
        // A sandbox may forbid the change, and the job can run without it.
        let set = |score: i16| file.write_at(score.to_string().as_bytes(), 0);
        let _ = set(self as i16);
        let spawned = spawn();
        let _ = set(*own);
        spawned
    }
}
