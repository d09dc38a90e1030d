//! The access files in a controller's state folder, and the link that makes one the default.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use xce_protocol::job::variables;
use xce_protocol::message::Role;
use xce_protocol::net::AccessFile;
use xce_protocol::system::{host_name, user_name};

use crate::authority::{Authority, Identity};

pub const ADMIN_FILE: &str = "admin.access";
const CONTROLLER_FILE: &str = "controller.access";
const PROBE_TIMEOUT: Duration = Duration::from_millis(300);

/// Returns the CA and the controller's own credentials, making both on the first start.
pub fn load_or_create(
    folder: &Path,
    address: SocketAddr,
) -> anyhow::Result<(Authority, AccessFile)> {
    let path = folder.join(CONTROLLER_FILE);
    let authority = match path.exists() {
        true => Authority::from_access(&AccessFile::read(&path)?, &path)?,
        false => {
            let lost =
                format!("{} is missing, and with it the key of this cluster's CA", path.display());
            ensure!(!folder.join("log.db").exists(), lost);
            Authority::generate()?
        }
    };
    let controller = Identity { name: Some(host_name()), ..Identity::of_role(Role::Controller) };
    let own = provide(&authority, &path, &controller, address)?;
    let admin =
        Identity { name: Some(user_name()), admin: true, ..Identity::of_role(Role::Client) };
    provide(&authority, &folder.join(ADMIN_FILE), &admin, address)?;
    Ok((authority, own))
}

/// Makes sure that the file is one of this cluster's, and has its present address.
pub fn provide(
    authority: &Authority,
    path: &Path,
    identity: &Identity,
    address: SocketAddr,
) -> anyhow::Result<AccessFile> {
    let controllers = vec![address.to_string()];
    let access = match AccessFile::read(path).ok().filter(|access| authority.has_issued(access)) {
        Some(access) if access.controllers == controllers => return Ok(access),
        Some(access) => AccessFile { controllers, ..access },
        None => authority.issue(identity, controllers)?,
    };
    access.write(path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(access)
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
