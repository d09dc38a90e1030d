//! Lending a preempted job's GPUs, and taking them back.
//!
//! The driver needs the job's processes to be running while it moves their memory. So the job is
//! suspended after its memory has left the GPUs, and continued before the memory returns.

use xce_model::job::Exit;
use xce_model::units::Size;

use super::gpu_watch::GpuWatch;
use crate::gpu::offload::{self, Direction, Moved};
use crate::processes::Pid;

#[derive(Default, Clone, Copy, PartialEq)]
enum Stage {
    #[default]
    Held,
    Asked,
    MovingOut,
    /// The job is suspended, and a round of samples after this one must show that it holds nothing.
    Verifying {
        round: u64,
    },
    Lent,
    MovingBack,
}

#[derive(Default)]
pub struct GpuLoan {
    stage: Stage,
    /// The host memory that the contents may take.
    room: Size,
    /// The room of an order that came while the contents were on their way back.
    next_room: Option<Size>,
    /// The first round of samples that is sure to show what the last move has brought back.
    settled_round: u64,
    /// The processes whose memory is being moved, and how much they had on the GPUs.
    pids: Vec<Pid>,
    size: Size,
    helper: Option<Pid>,
    moved: Option<Moved>,
}

/// What the shepherd must do for the loan to go on.
pub enum LoanStep {
    Suspend,
    Resume,
    /// The answer for the controller.
    Answer(Result<Size, String>),
    /// The job's GPU state is lost, so it must run again.
    Abandon,
}

impl GpuLoan {
    /// The order is repeated after a reconnect, and then gets its answer again.
    pub fn handle_order(&mut self, room: Size) -> Option<Result<Size, String>> {
        match self.stage {
            Stage::Held => (self.stage, self.room) = (Stage::Asked, room),
            Stage::Lent => return Some(Ok(self.size)),
            Stage::MovingBack => self.next_room = Some(room),
            Stage::Asked | Stage::MovingOut | Stage::Verifying { .. } => {}
        }
        None
    }

    pub fn is_helper(&self, pid: Pid) -> bool {
        self.helper == Some(pid)
    }

    /// Whether the driver is at work on the job's processes, and needs them to be running.
    pub fn is_moving(&self) -> bool {
        self.helper.is_some()
    }

    pub fn handle_exit(&mut self, exit: Exit) {
        (self.helper, self.moved) = (None, Some(exit.into()));
    }

    /// The host memory that the job may have besides its own limit, if a loan is under way.
    pub fn room(&self) -> Option<Size> {
        (self.stage != Stage::Held).then_some(self.room)
    }

    pub fn advance(&mut self, gpus: &GpuWatch, is_paused: bool) -> Vec<LoanStep> {
        let refuse = |why: &str| LoanStep::Answer(Err(why.into()));
        let (stage, steps) = match (self.stage, self.moved.take()) {
            (Stage::Asked, _) if gpus.rounds < self.settled_round => (Stage::Asked, Vec::new()),
            (Stage::Asked, _) if gpus.has_untraced => {
                (Stage::Held, vec![refuse("the driver does not say which processes are its own")])
            }
            (Stage::Asked, _) if !is_paused => {
                self.size = Size(gpus.processes.iter().map(|(_, mem)| mem.0).sum());
                self.pids = gpus.processes.iter().map(|(pid, _)| *pid).collect();
                self.pids.sort_unstable();
                self.pids.dedup();
                match self.size > self.room {
                    true => {
                        (Stage::Held, vec![refuse("its GPUs hold more than the host has free")])
                    }
                    false => (self.start(Direction::Out), Vec::new()),
                }
            }
            (Stage::MovingOut, Some(Moved::All)) => {
                (Stage::Verifying { round: gpus.rounds }, vec![LoanStep::Suspend])
            }
            (Stage::MovingOut, Some(Moved::Nothing)) => {
                (Stage::Held, vec![refuse("the driver cannot move its memory")])
            }
            (Stage::Verifying { .. } | Stage::Lent, _) if !is_paused => {
                (self.start(Direction::Back), Vec::new())
            }
            (Stage::Verifying { round }, _) if gpus.rounds > round => {
                match gpus.processes.iter().all(|(_, mem)| mem.0 == 0) {
                    true => (Stage::Lent, vec![LoanStep::Answer(Ok(self.size))]),
                    // The first round may have been taken before the memory had left.
                    false if gpus.rounds == round + 1 => (self.stage, Vec::new()),
                    false => (
                        Stage::Lent,
                        vec![
                            refuse("another of its processes has begun to use a GPU"),
                            LoanStep::Resume,
                        ],
                    ),
                }
            }
            (Stage::MovingBack, Some(Moved::All)) => {
                self.settled_round = gpus.rounds + 2;
                let next_room = self.next_room.take();
                self.room = next_room.unwrap_or(self.room);
                (if next_room.is_some() { Stage::Asked } else { Stage::Held }, Vec::new())
            }
            (Stage::MovingOut | Stage::MovingBack, Some(_)) => {
                (Stage::Held, vec![LoanStep::Abandon])
            }
            (stage, _) => (stage, Vec::new()),
        };
        let has_changed = std::mem::replace(&mut self.stage, stage) != stage;
        if has_changed && steps.is_empty() { self.advance(gpus, is_paused) } else { steps }
    }

    fn start(&mut self, direction: Direction) -> Stage {
        match self.pids.is_empty() {
            true => self.moved = Some(Moved::All),
            false => {
                self.helper = offload::spawn(direction, &self.pids).ok();
                self.moved = self.helper.is_none().then_some(Moved::Nothing);
            }
        }
        if direction == Direction::Out { Stage::MovingOut } else { Stage::MovingBack }
    }
}
