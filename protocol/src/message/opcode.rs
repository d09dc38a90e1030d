//! The opcodes, their bodies, and which role may send which.

use xce_model::identity::Role;

use super::{
    Access, Conf, ControllerControl, Forward, Hello, HostControl, Input, JobControl, JobSub, Join,
    Query, QueueControl, ReadOutput, Relay, Report, RunTasks, Update,
};
use crate::codec;
use crate::codec::DecodeError;
use xce_model::job::Explanation;
use xce_model::schedule::Decision;
use xce_model::{BString, JobId};

macro_rules! opcodes {
    ($($(#[$doc:meta])* $number:literal $name:literal $variant:ident($body:ty) from $roles:pat,)*) => {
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

            /// Whether the role may send it at all. Handlers go on to check owners and admins.
            pub fn allows(self, role: Role) -> bool {
                use Role::*;
                match self {
                    $(Self::$variant => matches!(role, $roles),)*
                }
            }
        }

        impl Request {
            pub fn opcode(&self) -> Opcode {
                match self {
                    $(Self::$variant(_) => Opcode::$variant,)*
                }
            }

            pub fn encode_body(&self, bytes: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(body) => codec::encode_into(body, bytes),)*
                }
            }

            pub fn decode(opcode: Opcode, body: &[u8]) -> Result<Self, DecodeError> {
                match opcode {
                    $(Opcode::$variant => codec::decode(body).map(Self::$variant),)*
                }
            }
        }
    };
}

opcodes! {
    /// Comes first. Further requests may follow without waiting for its answer.
    1 "hello" Hello(Hello) from _,
    /// A heartbeat, sent only when the link is idle. The answer is [`super::Reply::Done`].
    2 "nop" Nop(()) from _,
    3 "join" Join(Join) from Worker | Scheduler | Apiserver | Controller,
    4 "jobsub" JobSub(JobSub) from Client | Job | Apiserver,
    5 "get" Get(Query) from _,
    6 "update" Update(Update) from Client | Job | Worker | Apiserver,
    7 "jobcontrol" JobControl(JobControl) from Client | Job | Apiserver,
    8 "queuecontrol" QueueControl(QueueControl) from Client | Apiserver,
    9 "hostcontrol" HostControl(HostControl) from Client | Apiserver,
    /// The answer, [`super::Reply::Done`], says that the reports are committed.
    10 "notify" Notify(Vec<Report>) from Worker,
    11 "clusterconf" ClusterConf(Conf) from _,
    /// Running jobs go on.
    12 "shutdown" Shutdown(()) from Client,
    13 "output" Output(ReadOutput) from Client | Job | Apiserver,
    14 "input" Input(Input) from Client | Job,
    /// A worker's result for an order that has a relay's number.
    15 "relay" Relay(Relay) from Worker,
    16 "access" Access(Access) from Client | Worker,
    /// Gives up the waiting request with this id, which is then answered with a fault.
    17 "withdraw" Withdraw(u32) from _,
    /// Each decision is checked by itself. The answer is [`super::Reply::Decided`].
    18 "jobdispatch" JobDispatch(Vec<Decision>) from Scheduler,
    /// These are shown in place of the built-in reasons, while the jobs wait for resources.
    19 "setpreason" SetPReason(Vec<(JobId, Explanation)>) from Scheduler,
    20 "clrpreason" ClrPReason(Vec<JobId>) from Scheduler,
    /// Only for the job's owner.
    21 "runtasks" RunTasks(RunTasks) from Client | Job,
    /// One controller's message to another. It needs no hello, and gets no answer.
    22 "raft" Raft(BString) from Controller,
    /// The part of a backup from this offset. The first request on a connection makes it.
    23 "backup" Backup(u64) from Client | Controller,
    24 "controllercontrol" ControllerControl(ControllerControl) from Client | Apiserver,
    25 "forward" Forward(Forward) from Apiserver,
    /// Any controller answers it, leader or not. It may take the place of a hello.
    26 "vitals" ControllerStatus(()) from _,
}

impl Opcode {
    /// Whether it may travel inside a [`Forward`]. The others are about the connection itself.
    pub fn may_be_forwarded(self) -> bool {
        use Opcode::{Forward, Hello, Join, Nop, Withdraw};
        self.allows(Role::Apiserver) && !matches!(self, Hello | Nop | Join | Withdraw | Forward)
    }
}
