//! Accounts for the random commands, and a check of their limits that counts from the attempts themselves.

use xce_model::account::{AccountConf, Holding};
use xce_model::resources::Resources;

use crate::state::State;

pub fn settings() -> Vec<AccountConf> {
    let accounts = [
        "name = 'all'\nmax = { cpus = 5, mem = '12M' }\nbudget = { cpu_hours = 1e6, period = 'day' }",
        "name = 'a'\nparent = 'all'\nmembers = ['ann']\nguaranteed = { cpus = 1 }\nmax_per_user = { gpus = 2, cpus = 4 }",
        "name = 'b'\nparent = 'all'\nmembers = ['ann']\nmax = { jobs = 2, licence = 1 }",
    ];
    accounts.into_iter().map(|text| toml::from_str(text).unwrap()).collect()
}

pub fn audit(state: &State) {
    for account in &state.conf().accounts {
        let mut held = Holding::default();
        let attempts = state.jobs().table().by_id().values().flat_map(|job| job.attempts());
        for (_, attempt) in attempts.filter(|(_, it)| !it.is_prefetched() && !it.members.is_empty())
        {
            if account.name == "all"
                || attempt.shape.account.as_ref().is_some_and(|own| *own == account.name)
            {
                held.jobs += 1;
                held.resources += &attempt.held();
                held.resources += &Resources {
                    named: attempt.shape.request.per_job.clone(),
                    ..Resources::default()
                };
            }
        }
        for (measure, limit) in account.max.0.iter().chain(&account.max_per_user.0) {
            assert!(
                held.amount(measure) <= *limit,
                "{} holds too many {measure}: {held:?}",
                account.name
            );
        }
    }
}
