//! Choosing the ports on which a step's first task can wait for the others.

use std::io;
use std::net::{Ipv4Addr, TcpListener};

use xce_model::fault::FaultKind;
use xce_protocol::message::{Answer, Reply};

pub fn offer(address: String) -> Answer {
    let ports = free_ports().map_err(|error| {
        FaultKind::CannotStart.because(format!("cannot find a free port: {error}"))
    })?;
    Ok(Reply::Rendezvous { address, ports })
}

fn free_ports() -> io::Result<[u16; 2]> {
    let listen = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0));
    let (one, other) = (listen()?, listen()?);
    Ok([one.local_addr()?.port(), other.local_addr()?.port()])
}
