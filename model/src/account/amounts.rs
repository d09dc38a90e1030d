//! What limits, guarantees and weights count, and how much of it somebody holds.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{AddAssign, SubAssign};

use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer, Serialize};

use crate::gpu::{Gpu, names_model};
use crate::host::Offer;
use crate::resources::{Grant, Resource, ResourceRequest, Resources};
use crate::shape::Shape;
use crate::units::{Gpus, Size};

/// A key of a table such as `max`. Its amounts are CPUs, bytes, thousandths of a GPU, or counts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Measure {
    Cpus,
    Mem,
    Gpus,
    /// The GPUs that `--gpu-model` would choose by this word.
    GpuModel(String),
    Jobs,
    Named(String),
}

impl Measure {
    pub fn of_key(key: &str) -> Self {
        match (key.to_ascii_lowercase().as_str(), key.split_once(':')) {
            ("cpus", _) => Self::Cpus,
            ("mem", _) => Self::Mem,
            ("gpus", _) => Self::Gpus,
            ("jobs", _) => Self::Jobs,
            (_, Some((kind, model))) if kind.eq_ignore_ascii_case("gpus") => {
                Self::GpuModel(model.trim().into())
            }
            _ => Self::Named(key.into()),
        }
    }

    pub fn counts_gpus(&self) -> bool {
        matches!(self, Self::Gpus | Self::GpuModel(_))
    }

    /// An amount without the name of what it counts.
    pub fn number(&self, amount: u64) -> String {
        match self {
            Self::Mem => Size(amount).to_string(),
            _ if self.counts_gpus() => (amount as f64 / f64::from(Gpus::DEVICE)).to_string(),
            _ => amount.to_string(),
        }
    }

    /// An amount in words, such as "2 h100 GPUs".
    pub fn describe(&self, amount: u64) -> String {
        let number = self.number(amount);
        let plural = if number == "1" { "" } else { "s" };
        match self {
            Self::Cpus => format!("{number} CPU{plural}"),
            Self::Mem => format!("{number} of memory"),
            Self::Gpus => format!("{number} GPU{plural}"),
            Self::GpuModel(model) => format!("{number} {model} GPU{plural}"),
            Self::Jobs => format!("{number} job{plural}"),
            Self::Named(name) => format!("{number} {name}"),
        }
    }

    /// The amount that a weight is the price of: a GiB, a whole GPU, or one of anything else.
    fn unit(&self) -> f64 {
        match self {
            Self::Mem => (1u64 << 30) as f64,
            _ if self.counts_gpus() => Gpus::DEVICE.into(),
            _ => 1.0,
        }
    }
}

/// Shows the key as the settings spell it.
impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpus => f.write_str("cpus"),
            Self::Mem => f.write_str("mem"),
            Self::Gpus => f.write_str("gpus"),
            Self::GpuModel(model) => write!(f, "gpus:{model}"),
            Self::Jobs => f.write_str("jobs"),
            Self::Named(name) => f.write_str(name),
        }
    }
}

/// A table such as `{ gpus = 8, mem = "1T" }`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Amounts(pub Vec<(Measure, u64)>);

impl Amounts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, measure: &Measure) -> Option<u64> {
        self.0.iter().find(|(own, _)| own == measure).map(|(_, amount)| *amount)
    }

    /// The entries that count something of the holding, each with the holding's own amount last.
    pub fn concerning<'a>(
        &'a self,
        holding: &Holding,
    ) -> impl Iterator<Item = (&'a Measure, u64, u64)> {
        let all =
            self.0.iter().map(|(measure, amount)| (measure, *amount, holding.amount(measure)));
        all.filter(|(.., own)| *own > 0)
    }
}

impl fmt::Display for Amounts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let entries =
            self.0.iter().map(|(measure, amount)| format!("{measure}={}", measure.number(*amount)));
        f.write_str(&Vec::from_iter(entries).join(","))
    }
}

impl<'de> Deserialize<'de> for Amounts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_map(AmountsVisitor),
            false => Deserialize::deserialize(deserializer).map(Self),
        }
    }
}

struct AmountsVisitor;

impl<'de> de::Visitor<'de> for AmountsVisitor {
    type Value = Amounts;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table such as { gpus = 8, mem = \"1T\" }")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut table: M) -> Result<Amounts, M::Error> {
        let mut amounts = Amounts::default();
        while let Some(key) = table.next_key::<String>()? {
            let measure = Measure::of_key(&key);
            let amount = match measure {
                Measure::Mem => table.next_value::<Size>()?.0,
                _ if measure.counts_gpus() => table.next_value::<Gpus>()?.0.into(),
                _ => table.next_value()?,
            };
            if amounts.get(&measure).is_some() {
                return Err(de::Error::custom(format!("{measure} is given twice")));
            }
            amounts.0.push((measure, amount));
        }
        Ok(amounts)
    }
}

/// What a unit of each resource counts for in fair share, in millionths.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Weights(pub Vec<(Measure, u64)>);

impl Weights {
    const ONE: f64 = 1e6;

    pub fn sum(&self, holding: &Holding) -> f64 {
        let price = |(measure, weight): &(Measure, u64)| {
            holding.amount(measure) as f64 / measure.unit() * *weight as f64
        };
        self.0.iter().map(price).sum::<f64>() / Self::ONE
    }
}

impl<'de> Deserialize<'de> for Weights {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Deserialize::deserialize(deserializer).map(Self);
        }
        let mut weights = Vec::new();
        for (key, weight) in BTreeMap::<String, f64>::deserialize(deserializer)? {
            if !(0.0..=Self::ONE).contains(&weight) {
                return Err(de::Error::custom(format!(
                    "the weight of {key} must be between 0 and a million"
                )));
            }
            weights.push((Measure::of_key(&key), (weight * Self::ONE).round() as u64));
        }
        Ok(Self(weights))
    }
}

/// What some jobs hold together, or what some hosts have. Arithmetic saturates.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Holding {
    pub resources: Resources,
    pub jobs: u32,
    /// The part of the GPUs whose model is known. No amount is zero.
    pub gpus_by_model: BTreeMap<String, u64>,
}

impl Holding {
    pub fn amount(&self, measure: &Measure) -> u64 {
        match measure {
            Measure::Cpus => self.resources.amount(Resource::Cpus),
            Measure::Mem => self.resources.amount(Resource::Mem),
            Measure::Gpus => self.resources.amount(Resource::Gpus),
            Measure::Named(name) => self.resources.amount(Resource::Named(name)),
            Measure::Jobs => self.jobs.into(),
            Measure::GpuModel(wanted) => {
                let matching =
                    self.gpus_by_model.iter().filter(|(model, _)| names_model(wanted, model));
                matching.map(|(_, amount)| amount).sum()
            }
        }
    }

    /// All that a host has in service.
    pub fn of_host(offer: &Offer) -> Self {
        let named = offer.resources.iter().filter(|(_, count)| **count > 0);
        let named = named.map(|(name, count)| (name.clone(), *count)).collect();
        let mut all = Self::from(Resources {
            cpus: offer.cpus,
            mem: offer.mem,
            named,
            ..Resources::default()
        });
        for gpu in offer.gpus_in_service() {
            all.resources.gpus.0 += Gpus::DEVICE;
            all.add_model(gpu, Gpus::whole(1));
        }
        all
    }

    /// What a member keeps from others on its host. For an exclusive job that is all of the host.
    pub fn of_member(shape: &Shape, grant: &Grant, offer: &Offer) -> Self {
        if shape.request.exclusive {
            let mut all = Self::of_host(offer);
            all.resources.named.clone_from(&grant.resources.named);
            return all;
        }
        let mut own = Self::from(grant.resources.clone());
        for held in &grant.gpus {
            if let Some(gpu) = offer.gpus.iter().find(|gpu| gpu.id == held.id) {
                own.add_model(gpu, held.share);
            }
        }
        own
    }

    /// What an element holds once, however many members it has.
    pub fn of_job(shape: &Shape) -> Self {
        let named = shape.request.per_job.clone();
        Self { jobs: 1, ..Resources { named, ..Resources::default() }.into() }
    }

    /// The least that an element holds, whichever hosts it gets.
    pub fn least_of(shape: &Shape) -> Self {
        let (request, layout) = (&shape.request, shape.tasks());
        let mut least = Self::of_job(shape);
        if shape.task_type.is_some() {
            return least;
        }
        least.resources += &request.total(layout.least_tasks(), layout.least_hosts().unwrap_or(1));
        if request.per_host.mem == ResourceRequest::ALL_MEMORY {
            least.resources.mem = Size(1);
        }
        if request.has_unsized_share() {
            least.resources.gpus = Gpus(1);
        }
        if let Some([model]) = request.gpu_filter.as_ref().map(|filter| &filter.models[..]) {
            least = least.with_gpus_of(model);
        }
        least
    }

    /// The holding, if all of its GPUs were of this model.
    pub fn with_gpus_of(mut self, model: &str) -> Self {
        let gpus = u64::from(self.resources.gpus.0);
        self.gpus_by_model = BTreeMap::from_iter((gpus > 0).then(|| (model.into(), gpus)));
        self
    }

    fn add_model(&mut self, gpu: &Gpu, share: Gpus) {
        if !gpu.model.is_empty() {
            *self.gpus_by_model.entry(gpu.model.clone()).or_default() += u64::from(share.0);
        }
    }

    /// The holding as a table that names only what there is some of.
    pub fn amounts(&self) -> Amounts {
        let models = self
            .gpus_by_model
            .iter()
            .map(|(model, amount)| (Measure::GpuModel(model.clone()), *amount));
        let named =
            self.resources.named.iter().map(|(name, count)| (Measure::Named(name.clone()), *count));
        let plain = [Measure::Jobs, Measure::Cpus, Measure::Mem, Measure::Gpus].map(|it| {
            let amount = self.amount(&it);
            (it, amount)
        });
        Amounts(
            plain
                .into_iter()
                .chain(models)
                .chain(named)
                .filter(|(_, amount)| *amount > 0)
                .collect(),
        )
    }
}

impl From<Resources> for Holding {
    fn from(resources: Resources) -> Self {
        Self { resources, jobs: 0, gpus_by_model: BTreeMap::new() }
    }
}

impl AddAssign<&Self> for Holding {
    fn add_assign(&mut self, more: &Self) {
        self.resources += &more.resources;
        self.jobs = self.jobs.saturating_add(more.jobs);
        for (model, amount) in &more.gpus_by_model {
            *self.gpus_by_model.entry(model.clone()).or_default() += amount;
        }
    }
}

impl SubAssign<&Self> for Holding {
    fn sub_assign(&mut self, less: &Self) {
        self.resources -= &less.resources;
        self.jobs = self.jobs.saturating_sub(less.jobs);
        self.gpus_by_model.retain(|model, own| {
            *own = own.saturating_sub(less.gpus_by_model.get(model).copied().unwrap_or(0));
            *own > 0
        });
    }
}
