//! Container runtimes, and how a job with an image finds a host that has one.
//!
//! A worker names its runtimes in a label, and the controller gives the job a requirement on that
//! label. So a scheduler needs to know nothing of containers.

use serde::{Deserialize, Serialize};

use super::{JobOption, Options, Requirement};
use crate::text::printable;
use crate::{Invalid, invalid};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    Apptainer,
    Podman,
}

impl Runtime {
    /// All runtimes, in the order of preference.
    pub const ALL: [Self; 2] = [Self::Apptainer, Self::Podman];
    pub const LABEL: &str = "container";

    /// The runtime's name, which is also the name of its program.
    pub fn name(self) -> &'static str {
        ["apptainer", "podman"][self as usize]
    }

    /// The value of [`Self::LABEL`] on a host that has these runtimes.
    pub fn label(runtimes: &[Self]) -> String {
        let present = Self::ALL.into_iter().filter(|runtime| runtimes.contains(runtime));
        present.map(Self::name).collect::<Vec<_>>().join("+")
    }

    /// Whether the job's requirements allow this runtime.
    pub fn suits(self, options: &Options) -> bool {
        let mut on_runtime = options.requirements().filter(|wanted| wanted.label == Self::LABEL);
        on_runtime.all(|wanted| wanted.is_met_among(|_| Some(self.name())))
    }

    fn can_run(self, image: &[u8]) -> bool {
        match ImageKind::of(image) {
            ImageKind::Folder | ImageKind::Archive | ImageKind::Registry => true,
            ImageKind::Sif | ImageKind::ApptainerLibrary => self == Self::Apptainer,
            ImageKind::PodmanName => self == Self::Podman,
        }
    }
}

/// The kind of an image, as its name shows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ImageKind {
    /// `tools.sif`
    Sif,
    /// An unpacked root file system: `./rootfs`, `/images/tools`.
    Folder,
    /// `docker-archive:tools.tar`, `oci-archive:tools.tar`
    Archive,
    /// `docker://debian:12`
    Registry,
    /// `library://...`, `oras://...`
    ApptainerLibrary,
    /// `localhost/tools:2`
    PodmanName,
}

impl ImageKind {
    pub fn of(image: &[u8]) -> Self {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|p| image.starts_with(p.as_bytes()));
        match image {
            _ if starts(&["docker://"]) => Self::Registry,
            _ if starts(&["library://", "oras://"]) => Self::ApptainerLibrary,
            _ if starts(&["docker-archive:", "oci-archive:"]) => Self::Archive,
            _ if image.to_ascii_lowercase().ends_with(b".sif") => Self::Sif,
            _ if starts(&["/", "./", "../"]) || image.ends_with(b"/") => Self::Folder,
            _ => Self::PodmanName,
        }
    }

    /// The file or folder that holds the image, if one does.
    pub fn path(image: &str) -> Option<&str> {
        match Self::of(image.as_bytes()) {
            Self::Sif | Self::Folder => Some(image),
            Self::Archive => image.split(':').nth(1),
            Self::Registry | Self::ApptainerLibrary | Self::PodmanName => None,
        }
    }
}

/// Keeps a job that has an image to hosts with a runtime that can run it and is `allowed`.
pub fn require_runtime(options: &mut Options, allowed: &[Runtime]) -> Result<(), Invalid> {
    let Some(image) = options.image() else { return Ok(()) };
    let fits = |runtime: &Runtime| runtime.can_run(image) && runtime.suits(options);
    let able: Vec<_> = Runtime::ALL.into_iter().filter(fits).collect();
    let usable = able.iter().filter(|runtime| allowed.contains(runtime));
    let mut values: Vec<_> = usable.map(|runtime| runtime.name().to_owned()).collect();
    if values.is_empty() {
        let image = printable(image);
        return Err(match &able[..] {
            [] => invalid!("--image {image} needs a runtime that --require container rules out"),
            [one] => {
                invalid!("--image {image} needs {}, which this cluster does not allow", one.name())
            }
            _ => invalid!("--image: this cluster allows no container runtime"),
        });
    }
    values.push(Runtime::label(&Runtime::ALL));
    let requirement =
        Requirement { label: Runtime::LABEL.into(), values: values.into(), negated: false };
    options.set(JobOption::Require(Box::new(requirement)));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::parse_option;

    fn requirement(given: &[(&str, &str)], allowed: &[Runtime]) -> Result<String, Invalid> {
        let parse = |(name, value): &(&str, &str)| parse_option(name, Some(value.as_bytes()));
        let mut options: Options = given.iter().map(parse).collect::<Result<_, _>>()?;
        require_runtime(&mut options, allowed)?;
        Ok(options.requirements().map(ToString::to_string).collect())
    }

    #[test]
    fn the_image_the_cluster_and_the_user_each_narrow_the_choice() {
        let (both, podman) = (&Runtime::ALL, Ok("container=podman,apptainer+podman".into()));
        assert_eq!(requirement(&[("image", "localhost/a")], both), podman);
        assert_eq!(requirement(&[("image", "./root")], &[Runtime::Podman]), podman);
        assert_eq!(requirement(&[("image", "/r"), ("require", "container=podman")], both), podman);
        let refused = requirement(&[("image", "a.sif")], &[Runtime::Podman]).unwrap_err();
        assert_eq!(refused.0, "--image a.sif needs apptainer, which this cluster does not allow");
        assert_eq!(requirement(&[], &[]), Ok(String::new()));
    }
}
