//! The connection to a cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use xce_model::job::{JobState, Revision, Submitted};
use xce_model::json::{WhyView, compact};
use xce_model::{BString, Invalid, JobId, JobRef};
use xce_protocol::message::{Filter, JobVerb, Resize, Stream as OutputStream};
use xceclient::{CallWatch, Client, Graph, PastTime, Pending, Resubmission, Settings};

use crate::error::{exception, is_interrupted, without_gil};
use crate::spec::{self, Environment, GivenOptions, Spec};
use crate::streams::{CallRow, Stream, Watch, call_row};

/// A submission's ids and warnings.
type Accepted = (Vec<u64>, Vec<String>);

/// How often a wait with a limit lets signal handlers run.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "xce._native")]
pub struct Connection {
    settings: Settings,
    /// The client, and the process that has its thread. It is locked only under the GIL, so no fork
    /// finds it locked.
    client: Mutex<(Client, u32)>,
}

impl Connection {
    /// A forked child has no I/O thread, so it connects again.
    fn client(&self) -> PyResult<Client> {
        let mut own = self.client.lock().unwrap_or_else(PoisonError::into_inner);
        if own.1 != std::process::id() {
            *own = (Client::new(self.settings.clone()).map_err(exception)?, std::process::id());
        }
        Ok(own.0.clone())
    }
}

fn parsed<T: std::str::FromStr<Err = Invalid>>(text: &str) -> PyResult<T> {
    text.parse().map_err(exception)
}

fn all_parsed<T: std::str::FromStr<Err = Invalid>>(texts: &[String]) -> PyResult<Vec<T>> {
    texts.iter().map(|text| parsed(text)).collect()
}

fn accepted(py: Python, answer: Pending<Submitted>) -> PyResult<Accepted> {
    let Submitted { ids, warnings } = without_gil(py, || answer.wait())?;
    Ok((ids.into_iter().map(|id| id.0).collect(), warnings))
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Selection {
    ids: Vec<String>,
    all: bool,
    since: Option<String>,
    states: Vec<String>,
    queue: Option<String>,
    user: Option<String>,
    name: Option<Vec<u8>>,
    elements: bool,
    newest_first: bool,
    limit: Option<usize>,
}

#[pymethods]
impl Connection {
    #[new]
    #[pyo3(signature = (access=None, connect_timeout=None))]
    fn new(access: Option<PathBuf>, connect_timeout: Option<f64>) -> PyResult<Self> {
        let access = xce_protocol::net::AccessFile::locate(access.as_deref())
            .map_err(|cause| exception(xceclient::Error::Access(cause.0)))?;
        let settings = Settings {
            access: Some(std::path::absolute(access)?),
            connect_timeout: connect_timeout
                .map(|it| duration(it).min(xce_model::units::LONGEST_DURATION)),
            is_interrupted: Some(is_interrupted),
        };
        let client = Client::new(settings.clone()).map_err(exception)?;
        Ok(Self { settings, client: Mutex::new((client, std::process::id())) })
    }

    #[getter]
    fn access(&self) -> Option<PathBuf> {
        self.settings.access.clone()
    }

    fn user(&self, py: Python) -> PyResult<String> {
        let answer = self.client()?.greeting();
        Ok(without_gil(py, || answer.wait())?.name)
    }

    /// Without an environment, the jobs get this process's. That is read under the GIL, which keeps
    /// other threads from changing it meanwhile.
    #[pyo3(signature = (specs, environment=None))]
    fn submit(
        &self,
        py: Python,
        specs: Vec<PyRef<Spec>>,
        environment: Option<&Environment>,
    ) -> PyResult<Accepted> {
        let (client, jobs) = (self.client()?, specs.iter().map(|spec| spec.0.clone()).collect());
        match environment {
            Some(environment) => accepted(py, client.submit_in(environment.captured.clone(), jobs)),
            None => accepted(py, client.submit(jobs)),
        }
    }

    fn submit_graph(
        &self,
        py: Python,
        name: String,
        keep_going: bool,
        steps: Vec<(PyRef<Spec>, Vec<u32>)>,
    ) -> PyResult<Accepted> {
        let steps = steps.into_iter().map(|(spec, after)| (spec.0.clone(), after)).collect();
        let graph = Graph { name: name.into(), keep_going, steps, ..Graph::default() };
        accepted(py, self.client()?.submit_graph(graph))
    }

    fn resubmit(
        &self,
        py: Python,
        job: &str,
        states: Vec<String>,
        options: GivenOptions,
    ) -> PyResult<Accepted> {
        let revision =
            Revision { options: spec::parse(options).map_err(exception)?, ..Revision::default() };
        let mut copy = Resubmission {
            job: parsed(job)?,
            only_states: all_parsed(&states)?,
            revision,
            environment: None,
        };
        copy.resolve_folder().map_err(exception)?;
        accepted(py, self.client()?.resubmit(copy))
    }

    /// Why the job would wait, if it would.
    fn dry_run(&self, py: Python, spec: &Spec) -> PyResult<Option<(String, String)>> {
        let answer = self.client()?.dry_run(spec.0.clone());
        Ok(without_gil(py, || answer.wait())?.err().map(|why| (why.reason.code, why.reason.text)))
    }

    /// The job's final row, or `None` if the time has run out.
    fn wait(&self, py: Python, job: &str, timeout: f64) -> PyResult<Option<String>> {
        let (client, job, began) = (self.client()?, parsed(job)?, Instant::now());
        let mut answer = client.ended(job);
        loop {
            let left = duration(timeout).saturating_sub(began.elapsed());
            let ended = without_gil(py, || match left.is_zero() {
                true => client.ended_already(job),
                false => answer.wait_timeout(left.min(SIGNAL_CHECK)).transpose(),
            })?;
            if ended.is_some() || left.is_zero() {
                return Ok(ended.as_ref().map(compact));
            }
            py.check_signals()?;
        }
    }

    /// Answers as the `xcectl` command of this name does about one job.
    fn describe(&self, py: Python, what: &str, job: &str) -> PyResult<String> {
        let (client, job): (_, JobRef) = (self.client()?, parsed(job)?);
        without_gil(py, || {
            Ok(match what {
                "show" => compact(&client.job(job).wait()?),
                "flow" => compact(&client.flow(job.job)?),
                "usage" => compact(&client.live_usage(job, None).wait()?),
                "why" => {
                    let (state, explanation) = client.why(job).wait()?;
                    compact(&WhyView::new(job, state, &explanation))
                }
                _ => return Err(xce_model::invalid!("a job has no {what}").into()),
            })
        })
    }

    /// Answers as the `xcectl` command of this name does about the cluster.
    fn read(&self, py: Python, what: &str) -> PyResult<String> {
        let client = self.client()?;
        without_gil(py, || {
            Ok(match what {
                "cluster" => compact(&client.cluster().wait()?),
                "hosts" => compact(&client.hosts()?),
                "gpus" => compact(&client.gpus()?),
                "queues" => compact(&client.queues().wait()?),
                "accounts" => compact(&client.accounts().wait()?),
                "resources" => compact(&client.resources().wait()?),
                "reservations" => compact(&client.reservations().wait()?),
                _ => return Err(xce_model::invalid!("a cluster has no {what}").into()),
            })
        })
    }

    /// Gives how many elements the verb has acted on, and an exception for each job that refused.
    fn control(
        &self,
        py: Python,
        verb: &Verb,
        jobs: Vec<String>,
        states: Vec<String>,
    ) -> PyResult<(u64, Vec<PyErr>)> {
        let (client, jobs, states) =
            (self.client()?, all_parsed(&jobs)?, all_parsed::<JobState>(&states)?);
        let done = without_gil(py, || client.control_all(&verb.0, &jobs, &states))?;
        Ok((done.affected, done.refused.into_iter().map(|(_, fault)| exception(fault)).collect()))
    }

    fn jobs(&self, selection: Selection) -> PyResult<Stream> {
        let since = selection.since.as_deref().map(parsed::<PastTime>).transpose()?;
        let filter = Filter {
            jobs: all_parsed(&selection.ids)?,
            all: selection.all || since.is_some(),
            since: since.map(|time| time.0),
            states: all_parsed(&selection.states)?,
            queue: selection.queue,
            user: selection.user,
            name: selection.name.map(BString::from),
            elements: selection.elements,
            newest_first: selection.newest_first,
            ..Filter::default()
        };
        let pages = self.client()?.jobs(filter).limit(selection.limit.unwrap_or(usize::MAX));
        Ok(Stream::new(pages.map(|page| Ok(compact(&page?).into()))))
    }

    fn events(&self, py: Python, after: Option<u64>) -> PyResult<Stream> {
        let client = self.client()?;
        let newest = || without_gil(py, || Ok(client.event_page(None, false).wait()?.cursor));
        let mut cursor = after.map_or_else(newest, Ok)?;
        Ok(Stream::new(std::iter::repeat_with(move || {
            let page = client.event_page(Some(cursor), true).wait()?;
            cursor = page.cursor;
            Ok(compact(&page.events).into())
        })))
    }

    fn log(&self, py: Python, job: &str, stderr: bool, follow: bool) -> PyResult<Stream> {
        let (client, job) = (self.client()?, parsed(job)?);
        let stream = if stderr { OutputStream::Stderr } else { OutputStream::Stdout };
        let mut log = without_gil(py, || client.log(&client.job(job).wait()?, stream, follow))?;
        Ok(Stream::new(std::iter::from_fn(move || log.next_chunk().transpose())))
    }

    /// A page of results, and the index that the next page starts after.
    fn results(
        &self,
        py: Python,
        job: &str,
        after: Option<u32>,
    ) -> PyResult<(Vec<ResultRow>, Option<u32>)> {
        let answer = self.client()?.result_page(parsed(job)?, after);
        let (rows, next) = without_gil(py, || answer.wait())?;
        let rows =
            rows.iter().map(|row| (row.index, row.code, PyBytes::new(py, &row.bytes).unbind()));
        Ok((rows.collect(), next))
    }

    /// Some of these calls that have ended, once there are any.
    fn ended_calls(&self, py: Python, job: u64, indexes: Vec<u32>) -> PyResult<Vec<CallRow>> {
        let answer = self.client()?.ended_calls(JobId(job), indexes.into_iter().collect());
        without_gil(py, || answer.wait())?.into_iter().map(|call| call_row(py, call)).collect()
    }

    fn inputs(&self, py: Python, job: u64) -> PyResult<BTreeMap<u32, Py<PyBytes>>> {
        let answer = self.client()?.inputs(JobId(job));
        let inputs = without_gil(py, || answer.wait())?;
        Ok(inputs.iter().map(|(index, input)| (index, PyBytes::new(py, input).unbind())).collect())
    }

    fn watch(&self) -> PyResult<Watch> {
        Ok(Watch(CallWatch::new(self.client()?)))
    }
}

type ResultRow = (Option<u32>, u8, Py<PyBytes>);

/// What to do to a job.
#[pyclass(frozen, module = "xce._native")]
pub struct Verb(JobVerb);

#[pymethods]
impl Verb {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        Ok(Self(JobVerb::named(name).map_err(exception)?))
    }

    #[staticmethod]
    fn signal(signal: &str, main_only: bool) -> PyResult<Self> {
        Ok(Self(JobVerb::Signal { signal: parsed(signal)?, main_only }))
    }

    #[staticmethod]
    fn update(options: GivenOptions) -> PyResult<Self> {
        Ok(Self(JobVerb::Update(spec::parse(options).map_err(exception)?)))
    }

    #[staticmethod]
    fn resize(size: u32) -> Self {
        Self(JobVerb::Resize(Resize { size: Some(size), ..Resize::default() }))
    }
}
