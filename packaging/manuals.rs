//! Writes the man pages and the shell completions into a folder, for `make install`.

use std::path::PathBuf;

use clap_complete::Shell;

fn main() -> std::io::Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).expect("usage: manuals FOLDER"));
    let [pages, completions] = ["man", "completions"].map(|name| folder.join(name));
    std::fs::create_dir_all(&pages)?;
    std::fs::create_dir_all(&completions)?;
    for program in [
        xce_apiserver::command(),
        xce_controller::command(),
        xce_ctl::command(),
        xce_ctl::scheduler::command(),
        xce_worker::command(),
    ] {
        let mut program = program.disable_help_subcommand(true);
        program.build();
        let name = program.get_name().to_owned();
        for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
            clap_complete::generate_to(shell, &mut program, &name, &completions)?;
        }
        clap_mangen::generate_to(program, &pages)?;
    }
    Ok(())
}
