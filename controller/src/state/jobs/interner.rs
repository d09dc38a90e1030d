//! Keeping a long queue small: jobs that come together mostly have the same user and options, and
//! then share one copy of each.

use std::collections::VecDeque;
use std::sync::Arc;

use xce_model::job::Options;
use xce_model::shape::Shape;

use super::job::Job;

const REMEMBERED: usize = 8;

/// The users, options and shapes of the latest jobs.
#[derive(Default)]
pub struct Interner {
    users: VecDeque<Arc<String>>,
    options: VecDeque<Options>,
    shapes: VecDeque<Arc<Shape>>,
}

impl Interner {
    pub fn intern(&mut self, job: &mut Job) {
        share(&mut self.users, &mut job.user);
        if let Some(spec) = Arc::get_mut(&mut job.spec) {
            share(&mut self.options, &mut spec.options);
        }
        job.edit_attempts(|attempt| self.intern_shape(&mut attempt.shape));
    }

    pub fn intern_shape(&mut self, shape: &mut Arc<Shape>) {
        share(&mut self.shapes, shape);
    }
}

fn share<T: Clone + PartialEq>(latest: &mut VecDeque<T>, own: &mut T) {
    match latest.iter().find(|known| *known == own) {
        Some(known) => own.clone_from(known),
        None => {
            latest.truncate(REMEMBERED - 1);
            latest.push_front(own.clone());
        }
    }
}
