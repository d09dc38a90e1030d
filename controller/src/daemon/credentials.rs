//! The access files in a controller's state folder, and the link that makes one the default.

use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use xce_model::identity::Role;
use xce_model::job::variables;
use xce_protocol::net::{AccessFile, Candidacy, Credential, Identity, Validity};
use xce_system::{host_name, user_name};

use crate::authority::Authority;
use crate::config::Config;
use crate::keyring::{CONTROLLER_FILE, Keyring};
use crate::shared::Shared;
use crate::store::Log;

pub const ADMIN_FILE: &str = "admin.access";
const PROBE_TIMEOUT: Duration = Duration::from_millis(300);

pub fn administrator() -> Identity {
    Identity { admin: true, ..Identity::of_user(&user_name()) }
}

pub fn controller_named(name: &str) -> Identity {
    Identity { name: Some(name.into()), ..Identity::of_role(Role::Controller) }
}

pub fn write(access: &AccessFile, path: &Path) -> anyhow::Result<()> {
    access.write(path).with_context(|| format!("cannot write {}", path.display()))
}

/// The controller's own access file, which its folder keeps from the first start on. With none
/// `given`, that start makes a cluster of one, unless the settings have candidates.
pub fn load_own(
    folder: &Path,
    given: Option<&Path>,
    has_candidates: bool,
) -> anyhow::Result<(Keyring, Candidacy)> {
    let path = folder.join(CONTROLLER_FILE);
    let read = |path: &Path| {
        let access = AccessFile::read(path)?;
        let remedy = "`xced init` and `xcectl controller add` write those";
        let candidacy = (access.candidacy.clone()).with_context(|| {
            format!("{} is not a controller's access file; {remedy}", path.display())
        })?;
        anyhow::Ok((access, candidacy))
    };
    let kept = path.exists().then(|| read(&path)).transpose()?;
    let (access, candidacy) = match (kept.clone(), given.map(read).transpose()?) {
        (Some(kept), None) => kept,
        (Some(kept), Some(given)) if supersedes(&kept, &given) => kept,
        (Some((kept, old)), Some((given, new))) => {
            ensure!(
                (kept.cluster_name(), old.epoch, old.id)
                    == (given.cluster_name(), new.epoch, new.id),
                "{} holds the state of another controller than --access names, or of one that it \
                 replaces; start it with an empty folder",
                folder.display()
            );
            (given, new)
        }
        (None, Some(given)) => given,
        (None, None) => {
            ensure!(
                !Log::path_in(folder).exists(),
                "{} is missing, and with it the key of this cluster's CA",
                path.display()
            );
            ensure!(
                !has_candidates,
                "the settings have candidates, so this controller must be told which it is: \
                 `xced init -c FILE --out DIR` writes a file for each, to pass as --access"
            );
            let candidacy = Candidacy {
                epoch: 0,
                id: 1,
                candidate: None,
                founders: Vec::new(),
                level: None,
                ca_changes: 0,
            };
            let addresses = vec![Config::DEFAULT_LISTEN.into()];
            let access =
                Authority::generate()?.issue(&controller_named(&host_name()), addresses)?;
            (AccessFile { candidacy: Some(candidacy.clone()), ..access }, candidacy)
        }
    };
    let keyring = Keyring::new(access, given.unwrap_or(&path))?;
    if kept.is_none_or(|(kept, _)| kept != keyring.access) {
        write(&keyring.access, &path)?;
    }
    Ok((keyring, candidacy))
}

/// Whether the folder has been restored or recovered, or its CA replaced, since `given` was made.
fn supersedes(
    (kept, new): &(AccessFile, Candidacy),
    (given, old): &(AccessFile, Candidacy),
) -> bool {
    let has_newer_ca =
        (new.epoch, new.id) == (old.epoch, old.id) && new.ca_changes > old.ca_changes;
    kept.cluster_name() == given.cluster_name() && (new.epoch > old.epoch || has_newer_ca)
}

/// Makes sure that the file holds a valid credential of this cluster, with these addresses. The
/// credential does not expire, as it lies beside the CA's key.
pub fn provide(
    shared: &Shared,
    path: &Path,
    identity: &Identity,
    controllers: Vec<String>,
) -> anyhow::Result<()> {
    let counts = |credential: Credential| {
        let live = shared.live.read();
        credential.identity == *identity
            && live.state.cluster().trust.revoked_at(&credential).is_none()
    };
    let is_good = |access: &AccessFile| {
        shared.keyring().authority.has_issued(access) && access.credential().is_ok_and(counts)
    };
    let access = match AccessFile::read(path).ok().filter(is_good) {
        Some(access) if access.controllers == controllers => return Ok(()),
        Some(access) => AccessFile { controllers, ..access },
        None => {
            let (id, identity) = (shared.new_id(), identity.clone());
            shared.keyring().authority.grant(
                &Credential { id, identity, life: Validity::Endless, issuers: Vec::new() },
                controllers,
            )?
        }
    };
    write(&access, path)
}

/// Links the user's default access file to `admin`, unless they have one that works. Returns
/// whether `xcectl` will now find this cluster by itself.
pub fn make_default(admin: &Path) -> bool {
    let is_ours =
        |path: &Path| path.canonicalize().is_ok_and(|path| Some(path) == admin.canonicalize().ok());
    let variable = std::env::var_os(variables::ACCESS).filter(|path| !path.is_empty());
    let Some(link) = AccessFile::user_path().filter(|_| variable.is_none()) else {
        return variable.is_some_and(|path| is_ours(Path::new(&path)));
    };
    match AccessFile::locate(None) {
        Ok(default) if is_ours(&default) => return true,
        // A file of the user's own is never replaced.
        Ok(default) if answers(&default, admin) || (default == link && !link.is_symlink()) => {
            return false;
        }
        _ => {}
    }
    let _ = std::fs::remove_file(&link);
    link.parent().is_some_and(|folder| std::fs::create_dir_all(folder).is_ok())
        && std::os::unix::fs::symlink(admin, &link).is_ok()
}

/// Whether something other than this controller listens where the access file points.
fn answers(path: &Path, ours: &Path) -> bool {
    let addresses = |path| {
        AccessFile::read(path).ok().and_then(|access| access.resolve().ok()).unwrap_or_default()
    };
    let own = addresses(ours);
    let mut others = addresses(path).into_iter().filter(|address| !own.contains(address));
    others.any(|address| TcpStream::connect_timeout(&address, PROBE_TIMEOUT).is_ok())
}
