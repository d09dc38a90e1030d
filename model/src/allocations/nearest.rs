//! Finding what a job meant by a name that nothing in the cluster has.

use std::collections::BTreeSet;

use super::Allocations;
use crate::gpu::names_model;
use crate::hostlist::is_pattern;
use crate::job::Requirement;
use crate::shape::Shape;
use crate::text::suggestion;

impl Allocations {
    /// `"; did you mean X?"` for the first resource, task type, label, host or GPU model of the shape
    /// that is unknown and has a near neighbour, or else nothing.
    pub fn nearest_name(&self, shape: &Shape) -> String {
        let offers = || self.hosts.iter().map(|host| &host.offer);
        let shared = || self.conf.resources.iter().map(|resource| &resource.name);
        let resources = shape.request.names().map(|name| {
            unless_known(name, shared().chain(offers().flat_map(|offer| offer.resources.keys())))
        });
        let types = shape.task_type.iter();
        let types = types.map(|name| unless_known(name, offers().flat_map(|it| it.types.keys())));
        let wanted = shape.requirements.iter().filter(|wanted| !wanted.negated);
        let labels = wanted.map(|wanted| self.nearest_label(wanted));
        let filters = shape.request.gpu_filter.iter();
        let models = filters.flat_map(|it| &it.models).map(|model| self.nearest_model(model));
        let mut hints = resources.chain(types).chain(labels).chain(models);
        hints.find(|hint| !hint.is_empty()).unwrap_or_default()
    }

    fn nearest_label(&self, Requirement { label, values, .. }: &Requirement) -> String {
        let labels = || self.hosts.iter().map(|host| &host.offer.labels);
        let known: BTreeSet<_> = match label.as_str() {
            Requirement::HOST_LABEL => self.hosts.iter().map(|host| &host.name).collect(),
            _ => labels().filter_map(|labels| labels.get(label)).collect(),
        };
        if known.is_empty() {
            return unless_known(label, labels().flat_map(|labels| labels.keys()));
        }
        // One value that some host has is enough to meet the requirement.
        match values.iter().any(|value| known.contains(value) || is_pattern(value)) {
            true => String::new(),
            false => values.first().map(|it| unless_known(it, known)).unwrap_or_default(),
        }
    }

    /// A model is usually named by its one word with a digit, such as `h100`.
    fn nearest_model(&self, wanted: &str) -> String {
        let gpus = self.hosts.iter().flat_map(|host| &host.offer.gpus);
        let models = BTreeSet::from_iter(gpus.map(|gpu| gpu.model.as_str()));
        if models.iter().any(|model| names_model(wanted, model)) {
            return String::new();
        }
        let words = models.iter().flat_map(|model| model.split([' ', '-']));
        let numbered = words.filter(|word| word.contains(|it: char| it.is_ascii_digit()));
        suggestion(wanted, models.iter().copied().chain(numbered))
    }
}

/// A job may rightly name what only a host that has yet to join has. So a guess is made only if a
/// slip of the keyboard could explain the name.
fn unless_known<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> String {
    let known = BTreeSet::from_iter(known.into_iter().map(String::as_str));
    if known.contains(name) {
        return String::new();
    }
    let (typed, most_slips) = (name.to_lowercase(), (name.len() / 3).max(1));
    let is_near = |other: &&str| strsim::osa_distance(&typed, &other.to_lowercase()) <= most_slips;
    suggestion(name, known.into_iter().filter(is_near))
}
