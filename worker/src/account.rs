//! Unix users: looking them up, and acting as them.
//!
//! A root thread acts as a user by changing only its effective ids. The real and saved ones stay
//! root's, so it can change back, and the user cannot signal it.

use std::collections::HashMap;
use std::ffi::CString;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

/// How long the cache keeps a user's groups, and how long it keeps the answer that there is no such
/// user.
const FOUND_FOR: Duration = Duration::from_secs(60);
const MISSING_FOR: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Whom a job belongs to. `None` is the worker's own user, which takes no change of ids.
pub type Owner = Option<Account>;

impl Account {
    pub fn current() -> io::Result<Self> {
        Ok(Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            groups: rustix::process::getgroups()?.into_iter().map(Gid::as_raw).collect(),
        })
    }

    fn named(name: &str) -> io::Result<Option<Self>> {
        let user = match nix::unistd::User::from_name(name) {
            Ok(Some(user)) => user,
            // Some name services report a missing user with one of these errors.
            Ok(None) | Err(nix::Error::ENOENT | nix::Error::ESRCH) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        };
        let groups = nix::unistd::getgrouplist(&CString::new(name)?, user.gid)?;
        let groups = groups.into_iter().map(u32::from).collect();
        Ok(Some(Self { uid: user.uid.into(), gid: user.gid.into(), groups }))
    }

    /// The account with another of its groups as the primary one, or why it cannot have that.
    pub fn in_group(&self, name: &str) -> Result<Self, String> {
        let group = nix::unistd::Group::from_name(name).ok().flatten();
        let gid =
            group.ok_or_else(|| format!("there is no group {name} on this host"))?.gid.as_raw();
        if gid != self.gid && !rustix::process::getuid().is_root() {
            return Err(format!(
                "this worker is not root, so it cannot change to the group {name}"
            ));
        }
        match self.uid == 0 || gid == self.gid || self.groups.contains(&gid) {
            true => Ok(Self { gid, ..self.clone() }),
            false => Err(format!("the job's user is not in the group {name} on this host")),
        }
    }

    /// Makes the account's ids the effective ids of this thread alone, whose real user must be
    /// root.
    pub fn assume(&self) -> io::Result<()> {
        set_effective_user(0)?;
        let groups: Vec<_> = self.groups.iter().copied().map(Gid::from_raw_unchecked).collect();
        set_thread_groups(&groups)?;
        let real = rustix::process::getgid();
        set_thread_res_gid(real, Gid::from_raw_unchecked(self.gid), real)?;
        set_effective_user(self.uid)
    }

    /// Runs `action` as this user, and then restores the thread's ids.
    pub fn act<T>(&self, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let before = Self::current()?;
        let result = self.assume().and_then(|()| action());
        before.assume().unwrap_or_else(|_| std::process::abort());
        result
    }
}

fn set_effective_user(uid: u32) -> io::Result<()> {
    Ok(set_thread_res_uid(Uid::ROOT, Uid::from_raw_unchecked(uid), Uid::ROOT)?)
}

/// Does something with the worker's rights, in a thread that may be acting as a job's owner.
pub fn privileged<T>(action: impl FnOnce() -> T) -> T {
    let acting_as = rustix::process::geteuid();
    if acting_as == rustix::process::getuid() || set_effective_user(0).is_err() {
        return action();
    }
    let result = action();
    // Going on as root would hand root's rights to a user's paths.
    set_effective_user(acting_as.as_raw()).unwrap_or_else(|_| std::process::abort());
    result
}

/// The owner, or why this worker cannot run that user's jobs.
pub type Lookup = Result<Owner, String>;

/// A cache of look-ups that threads share, since each look-up may go to a directory server.
#[derive(Clone)]
pub struct Accounts {
    own_name: String,
    is_root: bool,
    known: Arc<Mutex<HashMap<String, (Lookup, Instant)>>>,
}

impl Accounts {
    pub fn new() -> Self {
        let is_root = rustix::process::geteuid().is_root();
        Self { own_name: xce_system::user_name(), is_root, known: Arc::default() }
    }

    pub fn only_user(&self) -> Option<String> {
        (!self.is_root).then(|| self.own_name.clone())
    }

    /// The cached result of looking a user up, if there is one. It never blocks.
    pub fn cached(&self, user: &str) -> Option<Lookup> {
        if user == self.own_name {
            return Some(Ok(None));
        }
        if !self.is_root {
            let own = &self.own_name;
            return Some(Err(format!("this worker is not root, so it runs only {own}'s jobs")));
        }
        let known = self.known();
        let (lookup, _) = known.get(user).filter(|(_, expiry)| Instant::now() < *expiry)?;
        Some(lookup.clone())
    }

    /// Looks a user up, which may block. It fails if the host cannot tell whether the user exists.
    pub fn look_up(&self, user: &str) -> io::Result<Lookup> {
        if let Some(lookup) = self.cached(user) {
            return Ok(lookup);
        }
        let lookup = match Account::named(user) {
            // The controller recognises root only by name, so another name for uid 0 would get
            // round its rules.
            Ok(Some(Account { uid: 0, .. })) if !xce_model::user_policy::is_root(user) => {
                Err(format!("{user} is another name for root on this host"))
            }
            Ok(Some(account)) => Ok(Some(account)),
            Ok(None) => Err(format!("there is no user {user} on this host")),
            Err(error) => return Err(error),
        };
        let now = Instant::now();
        let expiry = now + if lookup.is_ok() { FOUND_FOR } else { MISSING_FOR };
        let mut known = self.known();
        known.retain(|_, (_, expiry)| now < *expiry);
        known.insert(user.into(), (lookup.clone(), expiry));
        Ok(lookup)
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, (Lookup, Instant)>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts(is_root: bool) -> Accounts {
        Accounts { own_name: "ann".into(), is_root, known: Arc::default() }
    }

    #[test]
    fn a_worker_that_is_not_root_runs_only_its_own_jobs() {
        assert_eq!(accounts(false).cached("ann"), Some(Ok(None)));
        assert!(accounts(false).cached("root").unwrap().unwrap_err().contains("only ann's"));
    }

    #[test]
    fn a_look_up_is_remembered() {
        let accounts = accounts(true);
        assert_eq!(accounts.cached("root"), None);
        assert_eq!(accounts.look_up("root").unwrap().unwrap().unwrap().uid, 0);
        assert!(accounts.cached("root").is_some());
        assert!(accounts.look_up("no-such-user").unwrap().unwrap_err().contains("no user"));
    }
}
