//! Joining the standard streams to a port on which the job's owner listens.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::{Context, bail};
use xce_system::sockets;

pub fn serve(port: u16) -> anyhow::Result<ExitCode> {
    let connection = TcpStream::connect(own_listener(port)?)
        .with_context(|| format!("cannot connect to port {port}"))?;
    connection.set_nodelay(true)?;
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // `output` must be the pipe's only writer, so that dropping it ends that direction alone.
    rustix::stdio::dup2_stdout(File::open("/dev/null")?)?;
    std::thread::scope(|threads| {
        threads.spawn(|| {
            if io::copy(&mut &connection, &mut output).is_err() {
                // The server has reset the connection, and takes no more input either.
                std::process::exit(0);
            }
            drop(output);
        });
        // A failure is the server's reset, which the other thread sees too.
        let _ = io::copy(&mut input, &mut &connection);
        let _ = connection.shutdown(Shutdown::Write);
    });
    Ok(ExitCode::SUCCESS)
}

/// Jobs share a host's ports. If another user's server had taken this one, it would be sent the
/// owner's passwords and tokens.
fn own_listener(port: u16) -> anyhow::Result<SocketAddr> {
    let listeners = sockets::listeners_on(port).context("cannot list the host's ports")?;
    let mut address = match listeners.iter().find(|listener| listener.is_own) {
        Some(listener) => listener.address,
        None if listeners.is_empty() => bail!("nothing listens on port {port} of the job's host"),
        None => bail!("port {port} of the job's host belongs to another user"),
    };
    match &mut address {
        SocketAddr::V4(any) if any.ip().is_unspecified() => any.set_ip(Ipv4Addr::LOCALHOST),
        SocketAddr::V6(any) if any.ip().is_unspecified() => any.set_ip(Ipv6Addr::LOCALHOST),
        _ => {}
    }
    Ok(address)
}
