//! The table of opcodes: their bodies, which role may send each, and how each is handled.

use xce_model::identity::Role;
use xce_model::job::Explanation;
use xce_model::scheduler_interface::Decision;
use xce_model::{BString, JobId};

use super::{
    Access, Conf, ControllerControl, Forward, Hello, HostControl, JobControl, JobInput, JobSub,
    Join, Query, QueueControl, ReadOutput, RefusedOrder, Relay, Report, Resubmit, RunTasks,
    UpdateRequest,
};
use crate::codec::{self, DecodeError};

/// Each row is `number "name" Variant(Body) from roles`, and then the properties that it has:
///
/// - `leaseless for ROLES`: it needs no proof that the controller still leads, because it reads no
///   state or goes through the log, where a deposed leader can commit nothing.
/// - `lenient for BODIES`: it states facts, so fields of a newer level can be skipped.
/// - `waits for BODIES`: its answer may have to wait, so the controller keeps the request.
/// - `changes for BODIES`: a client that loses its answer cannot know whether it took effect.
macro_rules! opcodes {
    ($(
        $(#[$doc:meta])* $number:literal $name:literal $variant:ident($body:ty) from $roles:pat,
        $(leaseless for $leaseless:pat,)?
        $(lenient for $lenient:pat,)?
        $(waits for $waits:pat,)?
        $(changes for $changes:pat,)?
    )*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Opcode {
            $($variant = $number,)*
        }

        #[derive(Debug, Clone, PartialEq)]
        pub enum Request {
            $($(#[$doc])* $variant($body),)*
        }

        impl Opcode {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn from_number(number: u16) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Whether the role may send this opcode at all. Handlers go on to check owners and
            /// administrators.
            pub fn allows(self, role: Role) -> bool {
                use Role::*;
                match self {
                    $(Self::$variant => matches!(role, $roles),)*
                }
            }

            /// Whether only a controller that holds the leader's lease may answer this opcode.
            pub fn needs_lease(self, role: Role) -> bool {
                use Role::*;
                match (self, role) {
                    $($((Self::$variant, $leaseless) => false,)?)*
                    _ => true,
                }
            }

            /// Shows the type of the opcode's body to a visitor, which is how the schema is listed.
            pub fn visit_body(self, visitor: &mut impl BodyVisitor) {
                match self {
                    $(Self::$variant => visitor.visit::<$body>(),)*
                }
            }
        }

        impl Request {
            pub fn opcode(&self) -> Opcode {
                match self {
                    $(Self::$variant(_) => Opcode::$variant,)*
                }
            }

            pub fn may_wait(&self) -> bool {
                match self {
                    $($(Self::$variant($waits) => true,)?)*
                    _ => false,
                }
            }

            pub fn is_change(&self) -> bool {
                match self {
                    $($(Self::$variant($changes) => true,)?)*
                    _ => false,
                }
            }

            fn is_lenient(&self) -> bool {
                match self {
                    $($(Self::$variant($lenient) => true,)?)*
                    _ => false,
                }
            }

            pub fn encode_body(&self, bytes: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(body) => codec::encode_into(body, bytes),)*
                }
            }

            /// Fails on a field of a newer level, unless the request can do without that field.
            pub fn decode(opcode: Opcode, body: &[u8]) -> Result<Self, DecodeError> {
                let strict = match opcode {
                    $(Opcode::$variant => codec::decode_strict(body).map(Self::$variant),)*
                };
                strict.or_else(|error| {
                    let lenient = match opcode {
                        $(Opcode::$variant => codec::decode(body).map(Self::$variant),)*
                    };
                    lenient.ok().filter(Self::is_lenient).ok_or(error)
                })
            }
        }
    };
}

pub trait BodyVisitor {
    fn visit<T: serde::de::DeserializeOwned>(&mut self);
}

opcodes! {
    /// The first request on a connection. Further requests may follow without waiting for its
    /// answer.
    1 "hello" Hello(Hello) from _, leaseless for _, lenient for _,
    /// A heartbeat, sent only when the link is idle. The answer is [`super::Reply::Done`], or for a worker
    /// that can read it an empty [`super::Reply::Rest`].
    2 "nop" Nop(()) from _, leaseless for _,
    3 "join" Join(Join) from Worker | Scheduler | Apiserver | Controller,
        leaseless for _, lenient for _, waits for Join::Apiserver { .. },
    4 "jobsub" JobSub(JobSub) from Client | Job | Apiserver,
        leaseless for _, changes for JobSub { dry_run: false, .. },
    5 "get" Get(Query) from _,
        waits for Query::Wait(_) | Query::Events { .. } | Query::Changes { .. }
            | Query::Members { .. } | Query::LiveUsage { .. } | Query::EndedCalls { .. },
    6 "update" Update(UpdateRequest) from Client | Job | Worker | Apiserver,
        leaseless for _, lenient for UpdateRequest::Offer(_), changes for _,
    7 "jobcontrol" JobControl(JobControl) from Client | Job | Apiserver,
        leaseless for _, changes for _,
    8 "queuecontrol" QueueControl(QueueControl) from Client | Apiserver, changes for _,
    9 "hostcontrol" HostControl(HostControl) from Client | Apiserver, changes for _,
    /// The answer, [`super::Reply::Done`], says that the reports are committed.
    10 "notify" Notify(Vec<Report>) from Worker, leaseless for _, lenient for _,
    /// Reads or reloads the settings. A worker needs no lease, because its join follows at once and
    /// a refusal here would make it hang up on a join that succeeds.
    11 "clusterconf" ClusterConf(Conf) from _, leaseless for Worker,
    /// Stops the controllers. Running jobs go on.
    12 "shutdown" Shutdown(()) from Client, changes for _,
    13 "output" Output(ReadOutput) from Client | Job | Apiserver, waits for _,
    14 "input" Input(JobInput) from Client | Job, waits for _,
    /// A worker's result for an order that has a relay's number.
    15 "relay" Relay(Relay) from Worker, leaseless for _, lenient for _,
    16 "access" Access(Access) from Client | Worker,
    /// Gives up the waiting request with this id, which is then answered with a fault.
    17 "withdraw" Withdraw(u32) from _, leaseless for _,
    /// An external scheduler's decisions, each checked by itself. The answer is
    /// [`super::Reply::Decided`].
    18 "jobdispatch" JobDispatch(Vec<Decision>) from Scheduler, leaseless for _,
    /// Pending reasons to show in place of the built-in ones, while the jobs wait for resources.
    19 "setpreason" SetPReason(Vec<(JobId, Explanation)>) from Scheduler, lenient for _,
    20 "clrpreason" ClrPReason(Vec<JobId>) from Scheduler,
    /// Starts or controls a step. Only the job's owner may send this.
    21 "runtasks" RunTasks(RunTasks) from Client | Job, waits for _,
    /// One controller's message to another. It needs no hello, and gets no answer.
    22 "raft" Raft(BString) from Controller,
    /// Asks for the part of a backup from this offset. The first request on a connection makes the
    /// backup. A new leader may have to fetch a backup from a follower before it can commit
    /// anything.
    23 "backup" Backup(u64) from Client | Controller, leaseless for Controller, waits for _,
    24 "controllercontrol" ControllerControl(ControllerControl) from Client | Apiserver,
        changes for _,
    25 "forward" Forward(Forward) from Apiserver,
    /// Asks one controller, leader or not, how it is doing. This request may take the place of a
    /// hello.
    26 "status" ControllerStatus(()) from _, leaseless for _,
    /// Gives back an order that the worker cannot read.
    27 "refuse" Refuse(RefusedOrder) from Worker, leaseless for _, lenient for _,
    /// Renews the worker's lease. The body is what is left of the present one, if the worker knows.
    28 "lease" RenewLease(Option<std::time::Duration>) from Worker,
    29 "resubmit" Resubmit(Resubmit) from Client | Job | Apiserver,
        changes for Resubmit { dry_run: false, .. },
    /// The heartbeat of a worker that has no attempts. The answer is [`super::Reply::Rest`].
    30 "rest" Rest(()) from Worker, leaseless for _,
}

impl Opcode {
    /// Whether the opcode may travel inside a [`Forward`]. Opcodes about the connection itself may
    /// not.
    pub fn may_be_forwarded(self) -> bool {
        use Opcode::{Forward, Hello, Join, Nop, Withdraw};
        self.allows(Role::Apiserver) && !matches!(self, Hello | Nop | Join | Withdraw | Forward)
    }
}
