//! Which entities a watch covers.

use std::ops::RangeInclusive;
use std::str::FromStr;

use super::Entity;
use super::EntityKind::{self, ComputeInstance, Gpu, GpuInstance};
use crate::device::{self, Usable};
use crate::{Error, Result};

/// A choice of GPUs and MIG instances. The default is those that this process may use.
///
/// It parses from a list with commas or line ends, as `dcgmi dmon -i` takes it:
///
/// | Item | Means |
/// |---|---|
/// | `0`, `gpu:0`, `g:0` | A GPU, by [`Entity::id`] |
/// | `instance:21`, `i:21` | A GPU instance, likewise |
/// | `compute_instance:3`, `c:3` | A compute instance, likewise |
/// | `GPU-8f1c...`, `MIG-41b2...` | A GPU or a MIG device's GPU instance, by the start of its UUID |
/// | `0/7`, `0/7/0` | An instance of a GPU, by the ids that nvidia-smi shows |
///
/// A number may be a range, `0-3` or `{0-3}`, or `*`: so `*/*` is every GPU instance.
#[derive(Clone, Debug, Default)]
pub struct Entities(Vec<Item>);

#[derive(Clone, Debug)]
struct Item {
    text: String,
    pattern: Pattern,
}

#[derive(Clone, Debug)]
enum Pattern {
    Id(EntityKind, Numbers),
    /// A GPU, then the NVML ids of up to two levels of instance.
    Path(Root, Vec<Numbers>),
    MigUuid(String),
}

#[derive(Clone, Debug)]
enum Root {
    Id(Numbers),
    Uuid(String),
}

type Numbers = Vec<RangeInclusive<u32>>;

impl FromStr for Entities {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        // dcgmi's way to ask for the default.
        if text.trim() == "-1" {
            return Ok(Self::default());
        }
        let mut in_braces = false;
        let items = text.split(|letter| {
            in_braces = letter == '{' || (in_braces && letter != '}');
            matches!(letter, ',' | '\n') && !in_braces
        });
        let item = |text: &str| {
            let bad = || format!("{text:?} is not an entity such as 0, 0-3, i:7, c:2, */* or a UUID");
            let pattern = pattern(&text.to_ascii_lowercase()).ok_or_else(|| Error::InvalidInput(bad()))?;
            Ok(Item { text: text.to_owned(), pattern })
        };
        let items: Vec<_> =
            items.map(str::trim).filter(|text| !text.is_empty()).map(item).collect::<Result<_>>()?;
        if items.is_empty() {
            return Err(Error::InvalidInput("the list of entities is empty".into()));
        }
        Ok(Self(items))
    }
}

fn pattern(text: &str) -> Option<Pattern> {
    if let Some((kind, ids)) = text.split_once(':') {
        let kind = match kind.trim() {
            "g" | "gpu" => Gpu,
            "i" | "instance" => GpuInstance,
            "c" | "ci" | "compute_instance" => ComputeInstance,
            _ => return None,
        };
        return Some(Pattern::Id(kind, numbers(ids)?));
    }
    let mut parts =
        text.strip_prefix("mig-").filter(|rest| rest.starts_with("gpu-")).unwrap_or(text).split('/');
    let root = parts.next()?.trim();
    let levels: Vec<_> = parts.map(numbers).collect::<Option<_>>()?;
    let is_uuid = |prefix| root.len() > 4 && root.starts_with(prefix);
    match levels.len() {
        0 if is_uuid("mig-") => Some(Pattern::MigUuid(root.to_owned())),
        0..=2 if is_uuid("gpu-") => Some(Pattern::Path(Root::Uuid(root.to_owned()), levels)),
        0..=2 => Some(Pattern::Path(Root::Id(numbers(root)?), levels)),
        _ => None,
    }
}

fn numbers(text: &str) -> Option<Numbers> {
    let text = text.trim();
    let text = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).unwrap_or(text);
    let range = |text: &str| {
        if text.trim() == "*" {
            return Some(ANY);
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    text.split(',').map(range).collect()
}

const ANY: RangeInclusive<u32> = 0..=u32::MAX;

fn holds(numbers: &Numbers, number: u32) -> bool {
    numbers.iter().any(|range| range.contains(&number))
}

impl Entities {
    /// The chosen ones among `all`, in the order of `all`. `local` is what NVML shows this process.
    pub(super) fn pick(
        &self,
        all: Vec<Entity>,
        local: impl FnOnce() -> Vec<device::Gpu>,
    ) -> Result<Vec<Entity>> {
        if all.is_empty() {
            return Err(Error::Incomplete("there is no GPU to watch".into()));
        }
        if self.0.is_empty() {
            return usable(all, &local());
        }
        let has_mig_uuid = self.0.iter().any(|item| matches!(item.pattern, Pattern::MigUuid(_)));
        let local = if has_mig_uuid { local() } else { Vec::new() };
        let mut chosen = vec![false; all.len()];
        for Item { text, pattern } in &self.0 {
            let found: Vec<usize> = (0..all.len()).filter(|&at| pattern.matches(&all[at], &local)).collect();
            let ambiguous = matches!(pattern, Pattern::Path(Root::Uuid(_), _))
                && found.iter().any(|&at| all[at].gpu != all[found[0]].gpu);
            if ambiguous {
                return Err(Error::InvalidInput(format!("more than one GPU's UUID starts with {text:?}")));
            }
            if pattern.misses(found.iter().map(|&at| all[at].id)) {
                return Err(no_such(text, &all));
            }
            found.into_iter().for_each(|at| chosen[at] = true);
        }
        if !chosen.contains(&true) {
            return Err(no_such(&self.0[0].text, &all));
        }
        Ok(all.into_iter().zip(chosen).filter_map(|(entity, chosen)| chosen.then_some(entity)).collect())
    }
}

impl Pattern {
    fn matches(&self, entity: &Entity, local: &[device::Gpu]) -> bool {
        match self {
            Self::Id(kind, ids) => entity.kind == *kind && holds(ids, entity.id),
            Self::Path(root, levels) => {
                let ids = [entity.gpu_instance, entity.compute_instance].into_iter().flatten();
                let on_gpu = match root {
                    Root::Id(gpus) => holds(gpus, entity.gpu),
                    Root::Uuid(start) => {
                        entity.gpu_uuid.iter().any(|uuid| uuid.to_ascii_lowercase().starts_with(start))
                    }
                };
                on_gpu
                    && ids.clone().count() == levels.len()
                    && ids.zip(levels).all(|(id, level)| holds(level, id))
            }
            Self::MigUuid(start) => {
                device::by_uuid(local, start).is_some_and(|part| covers(local, part, entity))
            }
        }
    }

    /// Whether it names something that is not among the ids found. A wildcard may find nothing.
    fn misses(&self, found: impl ExactSizeIterator<Item = u32> + Clone) -> bool {
        match self {
            Self::Path(_, levels) if levels.iter().flatten().any(|range| *range == ANY) => false,
            Self::Path(_, levels) if !levels.is_empty() => found.len() == 0,
            Self::Id(_, ids) | Self::Path(Root::Id(ids), _) => {
                let mut ends = ids
                    .iter()
                    .filter(|range| **range != ANY)
                    .flat_map(|range| [*range.start(), *range.end()]);
                ends.any(|end| found.clone().all(|id| id != end))
            }
            _ => found.len() == 0,
        }
    }
}

fn no_such(text: &str, all: &[Entity]) -> Error {
    let ids =
        |kind| all.iter().filter(|e| e.kind == kind).map(|e| e.id.to_string()).collect::<Vec<_>>().join(",");
    let instances = Some(ids(GpuInstance)).filter(|ids| !ids.is_empty()).unwrap_or_else(|| "none".into());
    Error::InvalidInput(format!(
        "there is no entity {text:?} (GPUs: {}; GPU instances: {instances})",
        ids(Gpu)
    ))
}

/// The GPUs and GPU instances that this process may use. An engine may see more GPUs, in another order.
fn usable(mut all: Vec<Entity>, local: &[device::Gpu]) -> Result<Vec<Entity>> {
    all.retain(|entity| entity.kind != ComputeInstance);
    // With no GPU in common, the engine is another machine's, and this process's limits say nothing about it.
    if all.iter().any(|entity| local.iter().any(|gpu| is_on(entity, gpu))) {
        let usable = device::usable(local);
        all.retain(|entity| usable.iter().any(|&part| covers(local, part, entity)));
    }
    if all.is_empty() {
        return Err(Error::Incomplete(
            "CUDA_VISIBLE_DEVICES hides every GPU; change it, or name the GPUs to watch".into(),
        ));
    }
    Ok(all)
}

pub(super) fn is_on(entity: &Entity, gpu: &device::Gpu) -> bool {
    gpu.uuid.is_some() && entity.gpu_uuid == gpu.uuid
}

fn covers(local: &[device::Gpu], part: Usable, entity: &Entity) -> bool {
    let gpu = &local[part.gpu];
    let devices = part.mig_device.map_or(&gpu.mig_devices[..], |at| &gpu.mig_devices[at..=at]);
    is_on(entity, gpu)
        && match entity.kind {
            Gpu => part.mig_device.is_none(),
            // A container may be given only some of a GPU's instances.
            GpuInstance => devices.iter().any(|device| Some(device.gpu_instance) == entity.gpu_instance),
            ComputeInstance => false,
        }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pick(text: &str) -> Result<String> {
        let gpu = |id| Entity::gpu(id, Some(format!("GPU-ab{id}f")), None, None);
        let instance = gpu(1).with_instance(7, 13, None);
        let all = vec![gpu(0), gpu(1), instance.clone(), instance.with_compute_instance(7, 0), gpu(2)];
        let picked = text.parse::<Entities>()?.pick(all, Vec::new)?;
        Ok(picked.iter().map(Entity::to_string).collect::<Vec<_>>().join(","))
    }

    #[test]
    fn reads_dcgmi_lists() {
        for (text, expected) in [
            ("2, 0,\r\n", "GPU 0,GPU 2"),
            ("\u{feff}GPU-ab2f\r\nGPU-ab0f\r\n", "GPU 0,GPU 2"),
            ("{0-1},GPU:1", "GPU 0,GPU 1"),
            ("g:{0,2},I:7,c:7", "GPU 0,GPU-I 7,GPU-CI 7,GPU 2"),
            ("*/*,2/*", "GPU-I 7"),
            ("1/13/0", "GPU-CI 7"),
            ("gpu-AB2,MIG-GPU-ab1f/13", "GPU-I 7,GPU 2"),
            ("-1", "GPU 0,GPU 1,GPU-I 7,GPU 2"),
        ] {
            assert_eq!(pick(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn refuses_what_is_not_there() {
        for text in [
            "",
            "3",
            "0,1-3",
            "2-1",
            "i:0",
            "0/*",
            "1/7",
            "GPU-ab",
            "GPU-ff",
            "MIG-1",
            "nvswitch:0",
            "0/0/0/0",
        ] {
            assert!(matches!(pick(text), Err(Error::InvalidInput(_))), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_list_picks_something_or_is_refused(text in "([0-9*/,:{} é-]|gpu|GPU-|MIG-|i:|c:|4294967295){0,8}") {
            match pick(&text) {
                Ok(picked) => prop_assert!(!picked.is_empty()),
                Err(error) => prop_assert_eq!(error.exit_status(), 2),
            }
        }
    }
}
