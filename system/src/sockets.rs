//! Who owns this machine's TCP sockets. A loopback port is open to every user of the machine, and
//! only the kernel's table says who is behind it.

use std::io;
use std::net::{SocketAddr, TcpStream};

use procfs::net::{TcpNetEntry, TcpState};

/// A socket that listens.
pub struct Listener {
    pub address: SocketAddr,
    pub is_own: bool,
}

fn table() -> io::Result<Vec<TcpNetEntry>> {
    let mut entries = procfs::net::tcp().map_err(io::Error::other)?;
    // A kernel without IPv6 has no such table.
    entries.extend(procfs::net::tcp6().unwrap_or_default());
    Ok(entries)
}

/// A socket that its process has closed has no inode, and the table then gives root as its user.
fn is_own(entry: &TcpNetEntry) -> bool {
    entry.inode != 0 && entry.uid == rustix::process::geteuid().as_raw()
}

pub fn listeners_on(port: u16) -> io::Result<Vec<Listener>> {
    let mut entries = table()?;
    entries.retain(|entry| entry.state == TcpState::Listen && entry.local_address.port() == port);
    let listener = |entry| Listener { is_own: is_own(&entry), address: entry.local_address };
    Ok(entries.into_iter().map(listener).collect())
}

/// Whether the other end of a loopback connection belongs to this process's user.
pub fn has_own_peer(connection: &TcpStream) -> io::Result<bool> {
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let ends = (plain(connection.peer_addr()?), plain(connection.local_addr()?));
    let is_peer = |it: &&TcpNetEntry| (plain(it.local_address), plain(it.remote_address)) == ends;
    Ok(table()?.iter().filter(is_peer).any(is_own))
}
