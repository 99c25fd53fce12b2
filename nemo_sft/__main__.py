from nemo_sft.cli import main

if __name__ == "__main__":
    main(prog_name="nemo-sft")
