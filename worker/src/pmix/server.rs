//! Serving one member's ranks: telling libpmix where all ranks are, and carrying out its fences as
//! barriers of the step.

use std::ffi::{CString, c_int};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use nix::sys::signal::SigSet;

use super::layout::{Layout, Member, are_releases_mixed};
use super::library::{
    ALL_RANKS, Callbacks, DONE_AT_ONCE, DataReady, DataWait, Info, NOT_FOUND, NOT_SUPPORTED,
    Opaque, PmixServer, Process, SUCCESS, Status, borrowed,
};
use super::link::ShepherdLink;
use super::mixed::RankData;
use super::{FromServer, LocalRanks, NAME, ToServer};

/// A client's first message names its namespace within this many bytes.
const GREETING_BYTES: u64 = 1024;
/// How long the library gets to clean up once the step is over.
const CLEAN_UP_TIME: Duration = Duration::from_millis(500);

const SEVERAL_LIBRARIES: &str = "the tasks are not all of one MPI library";

static CALLBACKS: Callbacks = Callbacks::new(client_connected, abort, fence, fetch_data);
/// The library's callbacks have no argument of ours, so they find the server here.
static SERVER: OnceLock<Server> = OnceLock::new();

struct Server {
    link: ShepherdLink,
    ranks: LocalRanks,
    /// The library and its address, from the first rank's connection on.
    library: OnceLock<Option<(PmixServer, SocketAddr)>>,
    /// This is set if the step's servers have libraries of different releases.
    mixed: OnceLock<RankData>,
    /// The connections that the library has let in, and those that have closed.
    admitted: AtomicUsize,
    closed: AtomicUsize,
}

pub fn main() -> ExitCode {
    // The shepherd reports a server that has gone, and nobody reads this process's errors.
    if serve().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn serve() -> Result<()> {
    rustix::thread::set_name(&CString::new(NAME)?)?;
    // A signal for the whole job is meant for the ranks, which may go on using the server.
    SigSet::all().thread_block()?;
    let listener = TcpListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdout(io::stderr())?;
    let link = ShepherdLink::on_standard_input()?;
    let Some(ToServer::Serve(ranks)) = link.receive() else { bail!("no ranks were named") };
    let (library, mixed, admitted, closed) = Default::default();
    let server = SERVER.get_or_init(|| Server { link, ranks, library, mixed, admitted, closed });
    std::thread::Builder::new().spawn(move || {
        for client in listener.incoming() {
            server.in_background(move || server.relay(&client?));
        }
    })?;
    while let Some(ToServer::Gathered(puts)) = server.link.receive() {
        server.link.end_barrier(puts);
    }
    if let Some(Some((library, _))) = server.library.get() {
        std::thread::Builder::new().spawn(|| {
            std::thread::sleep(CLEAN_UP_TIME);
            // SAFETY: it ends the process without running anything that the library may hold a lock of.
            unsafe { libc::_exit(0) }
        })?;
        library.finalize();
    }
    Ok(())
}

impl Server {
    fn fail(&self, error: &anyhow::Error) {
        self.link.send(&FromServer::Failed(format!("{error:#}")));
    }

    fn in_background(&'static self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        let reported = || task().unwrap_or_else(|error| self.fail(&error));
        if let Err(error) = std::thread::Builder::new().spawn(reported) {
            self.fail(&error.into());
        }
    }

    /// Passes a rank's connection on to the library. A stranger's connection is only closed.
    fn relay(&'static self, mut client: &TcpStream) -> Result<()> {
        let Some(greeting) = self.greeting_of_rank(client) else { return Ok(()) };
        let started = self.library.get_or_init(|| self.start().map_err(|it| self.fail(&it)).ok());
        let Some((_, address)) = started else {
            // The rank would take a closed connection for the absence of a launcher, so it waits
            // here until its step is stopped.
            let _ = client.read_to_end(&mut Vec::new());
            return Ok(());
        };
        let mut library = TcpStream::connect(address)?;
        client.set_nodelay(true).and_then(|()| library.set_nodelay(true))?;
        library.write_all(&greeting)?;
        let (mut from_client, mut to_library) = (client.try_clone()?, library.try_clone()?);
        self.in_background(move || {
            // A rank that is killed resets its connection, which is no failure of the server's.
            let _ = io::copy(&mut from_client, &mut to_library);
            let _ = to_library.shutdown(Shutdown::Write);
            Ok(())
        });
        let _ = io::copy(&mut library, &mut client);
        let was_admitted = self.closed.fetch_add(1, SeqCst) < self.admitted.load(SeqCst);
        if !was_admitted {
            self.fail(&anyhow::anyhow!("the host's PMIx library has turned a task away"));
        }
        let _ = client.shutdown(Shutdown::Both);
        Ok(())
    }

    /// Reads until the client has shown that it knows the step's namespace.
    fn greeting_of_rank(&self, client: &TcpStream) -> Option<Vec<u8>> {
        let (mut client, mut greeting) = (client.take(GREETING_BYTES), Vec::new());
        while !greeting.contains_str(&self.ranks.namespace) {
            let mut chunk = [0; GREETING_BYTES as usize];
            let read = client.read(&mut chunk).ok().filter(|&read| read > 0)?;
            greeting.extend(&chunk[..read]);
        }
        Some(greeting)
    }

    fn start(&self) -> Result<(PmixServer, SocketAddr)> {
        let LocalRanks { namespace, host, first, count, size } = &self.ranks;
        let (own_name, host_name) = (CString::new(NAME)?, CString::new(host.as_str())?);
        let settings = [
            Info::text("pmix.srv.nspace", &own_name),
            Info::rank("pmix.srv.rank", 0),
            Info::text("pmix.hname", &host_name),
            Info::flag("pmix.fqdn"),
        ];
        let library = PmixServer::start(&CALLBACKS, &settings)?;

        let (sender, gathered) = crossbeam_channel::bounded(1);
        self.link.gather(format!("{count} {} {host}", library.release()?).into(), move |puts| {
            let _ = sender.send(puts);
        });
        let puts = gathered.recv()?;
        let members = Member::all(&puts).context(SEVERAL_LIBRARIES)?;
        let layout = Layout::of(&members, *size).context(SEVERAL_LIBRARIES)?;
        if are_releases_mixed(&members)? {
            self.mixed.get_or_init(RankData::default);
        }
        let (hosts, ranks) = (CString::new(layout.hosts)?, CString::new(layout.ranks)?);
        let job = CString::new(namespace.as_str())?;
        let facts = [
            Info::text("pmix.jobid", &job),
            Info::number("pmix.univ.size", *size),
            Info::number("pmix.job.size", *size),
            Info::number("pmix.max.size", *size),
            Info::number("pmix.job.napps", 1),
            Info::number("pmix.appnum", 0),
            Info::text("pmix.nmap", &hosts),
            Info::text("pmix.pmap", &ranks),
        ];
        library.register_namespace(namespace, *count, &facts)?;
        for rank in *first..first + count {
            library.register_rank(namespace, rank)?;
        }
        let variables = library.variables_for(namespace, *first)?;
        let mut addresses = variables.iter().filter_map(|entry| {
            let (_, address) = entry.to_str().ok()?.split_once(";tcp4://")?;
            address.parse().ok()
        });
        let address = addresses.next().context("the PMIx library listens on no IPv4 port")?;
        Ok((library, address))
    }

    /// Carries out a fence to which the library has brought its `own` bytes.
    fn fence(&'static self, own: &[u8], wait: DataWait) -> Result<()> {
        let (Some(data), Some(Some((library, _)))) = (self.mixed.get(), self.library.get()) else {
            self.link.gather(own.into(), |puts| {
                wait.answer(bstr::concat(puts.iter().map(|(_, bytes)| bytes)));
            });
            return Ok(());
        };
        data.contribute(library, &self.ranks, move |own| {
            self.link.gather(own, move |puts| match data.learn(&puts) {
                Ok(()) => wait.answer(Vec::new()),
                Err(error) => self.fail(&error),
            });
        })
    }
}

extern "C" fn client_connected(_: *const Process, _: Opaque, _: Opaque, _: Opaque) -> Status {
    let server = SERVER.wait();
    let earlier = server.admitted.fetch_add(1, SeqCst);
    if earlier == server.ranks.count as usize && server.mixed.get().is_some() {
        // The library would give the new ranks the addresses that it has kept of the old ones.
        server.fail(&anyhow::anyhow!(
            "the hosts' PMIx releases differ, so each MPI program needs a task set of its own"
        ));
    }
    DONE_AT_ONCE
}

unsafe extern "C" fn abort(
    process: *const Process,
    _: Opaque,
    code: c_int,
    _: Opaque,
    _: Opaque,
    _: usize,
    _: Opaque,
    _: Opaque,
) -> Status {
    // SAFETY: the library passes the process that aborts.
    let rank = unsafe { (*process).rank };
    SERVER.wait().link.send(&FromServer::Aborted { rank, code: code as u8 });
    DONE_AT_ONCE
}

/// All of this server's ranks have entered a fence, and have brought `length` bytes.
unsafe extern "C" fn fence(
    processes: *const Process,
    count: usize,
    _: Opaque,
    _: usize,
    bytes: *const u8,
    length: usize,
    ready: DataReady,
    argument: Opaque,
) -> Status {
    let server = SERVER.wait();
    // SAFETY: the library passes at least one process.
    let processes = unsafe { std::slice::from_raw_parts(processes, count) };
    if count != server.ranks.size as usize && processes.iter().all(|it| it.rank != ALL_RANKS) {
        return NOT_SUPPORTED;
    }
    // SAFETY: all of these are the library's, which passes that many bytes, or null for none.
    let (own, wait) = unsafe { (borrowed(bytes, length), DataWait::new(ready, argument)) };
    server.fence(own, wait).unwrap_or_else(|error| server.fail(&error));
    SUCCESS
}

/// The library lacks something that a rank on another host may have published.
unsafe extern "C" fn fetch_data(
    process: *const Process,
    _: Opaque,
    _: usize,
    ready: DataReady,
    argument: Opaque,
) -> Status {
    // SAFETY: the library passes the process that it asks about.
    let rank = unsafe { (*process).rank };
    let Some(bytes) = SERVER.wait().mixed.get().and_then(|data| data.of(rank)) else {
        return NOT_FOUND;
    };
    // SAFETY: both are the library's.
    unsafe { DataWait::new(ready, argument) }.answer(bytes.into());
    SUCCESS
}
