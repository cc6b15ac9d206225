//! A process's place in a job.

use serde::{Deserialize, Serialize};

/// Each launcher's variables for the rank and the size. The innermost comes first: `torchrun` and `mpirun` run under Slurm.
const LAUNCHERS: [(&str, &str); 5] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMIX_RANK", "PMIX_SIZE"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank {
    pub number: u32,
    /// False only where the job is known to be this process alone.
    pub has_peers: bool,
}

impl Rank {
    pub fn of_this_process() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.trim().parse::<u32>().ok();
        LAUNCHERS
            .iter()
            .find_map(|(rank, size)| Some(Self { number: number(rank)?, has_peers: number(size) != Some(1) }))
    }
}
