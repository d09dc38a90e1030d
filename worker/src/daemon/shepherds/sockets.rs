//! The folder of sockets through which a later daemon finds the shepherds.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::shepherd_id::ShepherdId;

pub struct Sockets {
    folder: File,
}

impl Sockets {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { folder: File::open(path)? })
    }

    pub fn list(&self) -> io::Result<Vec<ShepherdId>> {
        let names = fs::read_dir(self.short_path())?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| ShepherdId::parse(name.to_str()?)).collect())
    }

    /// Makes a shepherd's listener. It exists before the shepherd does, so that every live shepherd
    /// can be found.
    pub fn bind(&self, id: ShepherdId) -> io::Result<UnixListener> {
        UnixListener::bind(self.path_of(id))
    }

    /// Connects to a shepherd, or returns `None` if the shepherd is dead.
    pub fn connect(&self, id: ShepherdId) -> io::Result<Option<UnixStream>> {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // With this option the greeting carries the shepherd's pid. The socket's peer credentials
        // have only the pid of the daemon that made the listener.
        net::sockopt::set_socket_passcred(&socket, true)?;
        match net::connect(&socket, &SocketAddrUnix::new(self.path_of(id))?) {
            Ok(()) => Ok(Some(socket.into())),
            Err(Errno::CONNREFUSED) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Removes a shepherd's socket. If that fails, the next daemon removes it.
    pub fn remove(&self, id: ShepherdId) {
        let _ = fs::remove_file(self.path_of(id));
    }

    fn path_of(&self, id: ShepherdId) -> PathBuf {
        self.short_path().join(id.to_string())
    }

    /// A socket's path may have only 107 bytes, and the state folder's can be of any length.
    fn short_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.folder.as_raw_fd()).into()
    }
}
